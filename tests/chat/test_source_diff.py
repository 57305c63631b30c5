import difflib
import random
import re

from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.source_diff import source_diff

few_lines = st.lists(st.sampled_from(["", "a", "b", "c", "-d"]), min_size=1, max_size=20)


def plain_diff(old, new):
    return "\n".join(difflib.unified_diff(old, new, "old", "new", lineterm=""))


@given(few_lines, few_lines)
def test_short_sources_are_compared_as_difflib_does(old, new):
    assert source_diff("\n".join(old), "\n".join(new), "old", "new") == plain_diff(old, new)


def test_the_diff_of_long_sources_applies_and_is_about_as_short():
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
    assert len(diff) < 1.05 * len(plain_diff(old, new))
