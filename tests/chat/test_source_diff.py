import difflib
import random
import re

from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.source_diff import source_diff

short_texts = st.lists(st.sampled_from(["", "a", "b", "c", "-d"]), max_size=20).map("\n".join)


@given(short_texts, short_texts)
def test_short_sources_are_compared_as_difflib_does(old, new):
    expected = difflib.unified_diff(old.split("\n"), new.split("\n"), "old", "new", lineterm="")
    assert source_diff(old, new, "old", "new") == "\n".join(expected)


def test_the_diff_of_long_sources_holds_the_edits_and_no_more():
    chooser = random.Random(0)
    old = [chooser.choice([f"line {number}", "{", "}"]) for number in range(5000)]
    new = [f"edit {number}" if number % 70 == 0 else line for number, line in enumerate(old)]
    del new[2200:2800]  # where the search starts
    diff = source_diff("\n".join(old), "\n".join(new), "old", "new")

    patched, hunks = list(old), re.findall(r"^@@ -(\d+),(\d+) .*\n((?:[-+ ].*\n?)+)", diff, re.MULTILINE)
    for start, count, body in reversed(hunks):
        kept = [line[1:] for line in body.splitlines() if line[0] != "-"]
        patched[int(start) - 1 : int(start) - 1 + int(count)] = kept
    assert patched == new
    assert re.findall(r"^\+(?!\+)(.*)", diff, re.MULTILINE) == [line for line in new if line.startswith("edit")]
