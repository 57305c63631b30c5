"""The parts of a verdict that need no trained model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.catalogue import formats
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.candidates import from_format
from chatplate_workers.verify.conversations import chat
from chatplate_workers.verify.decision import decide, fitted_weights
from chatplate_workers.verify.edits import common_rewordings, neighbours
from chatplate_workers.verify.faults import structural_fault
from chatplate_workers.verify.layout import lay_out
from tests.support import tiny

VOCABULARY = Vocabulary(tiny.make_tokenizer())
ROWS = st.dictionaries(st.sampled_from(sorted(fitted_weights())), st.floats(-1e3, 1e3))


@given(st.dictionaries(st.sampled_from(["other", "not_chat", "unchanged"]), ROWS, min_size=1))
def test_probabilities_add_up_to_one_and_the_likeliest_comes_first(rows):
    probabilities = list(decide(rows).probabilities.values())
    assert sum(probabilities) == pytest.approx(1)
    assert probabilities == sorted(probabilities, reverse=True)


def test_no_evidence_for_a_format_has_a_weight_against_it():
    assert min(weight for name, weight in fitted_weights().items() if "prior" not in name and "bias" not in name) >= 0


@pytest.mark.parametrize("name", [name for name, one in formats().items() if "{round}" not in one.user[0]])
def test_what_is_measured_is_what_the_template_writes(name):
    candidate, texts = from_format(formats()[name], "catalogue", VOCABULARY), ("Why so?", "It is.", "And then?", "No.")
    layout = lay_out(VOCABULARY, candidate.delimiters, texts)
    written = VOCABULARY.render(candidate.template.source, chat(*texts, "More?"))
    assert written.startswith(VOCABULARY.decode(layout.ids))
    assert candidate.stop.text in VOCABULARY.decode([layout.ids[at] for at in layout.stops[0]])
    assert structural_fault(candidate, candidate, VOCABULARY) is None


def test_a_catalogued_system_header_is_no_fault_where_only_the_other_headers_are_special_tokens():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|model|>"], special_tokens=True)
    candidate = from_format(formats()["metharme"], "catalogue", vocabulary := Vocabulary(tokenizer))
    assert structural_fault(candidate, candidate, vocabulary) is None


@given(st.sampled_from(sorted(formats())))
def test_a_neighbour_changes_one_slot_and_keeps_the_placeholders_whole(name):
    original = formats()[name]
    for kind, edited in (*neighbours(original), *common_rewordings(original)):
        slots = zip((*original.user, *original.assistant), (*edited.user, *edited.assistant), strict=True)
        assert sum(ours != theirs for ours, theirs in slots) <= (2 if kind == "spelling" else 1)
        assert "{" not in "".join([*edited.user, *edited.assistant]).format(bos="", eos="", round="")
