"""The parts of a verdict that need no trained model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.catalogue import formats
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify.alignment import Alignment
from chatplate_workers.verify.candidates import from_format
from chatplate_workers.verify.conversations import chat
from chatplate_workers.verify.decision import THRESHOLD, decide, fitted_weights
from chatplate_workers.verify.edits import common_rewordings, neighbours, split_header
from chatplate_workers.verify.faults import structural_fault
from chatplate_workers.verify.features import compute
from chatplate_workers.verify.layout import lay_out
from chatplate_workers.verify.likelihood import FirstToken, Likelihood
from chatplate_workers.verify.measurement import AgainstBase, Measurement
from chatplate_workers.verify.role_words import WordScores
from chatplate_workers.verify.variance import Variance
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


@pytest.mark.parametrize(
    ("header", "word"),
    [
        ("<|im_end|>\n<|im_start|>assistant\n", "assistant"),
        ("<|assistant|>\n<think></think>\n", "assistant"),
        ("### Response: Let's think step by step.", "Response"),
        ("{eos}(my clerk) ", "clerk"),
        ("<|START_OF_TURN_TOKEN|>{bos}", ""),
    ],
)
def test_a_headers_role_word_is_found_among_its_other_words(header, word):
    parts = split_header(header)
    assert (parts[1], "".join(parts)) == (word, header)


def measured_alike(*candidates, user=0.0, assistant=0.0):
    """The same clear evidence from a base for each, with these scores for ChatML's words."""
    likelihood = Likelihood([], [-12.0], [-12.0, -12.0], -3.0, -0.1, [-0.1, -12.0])
    against = AgainstBase(Alignment(0.05, 0.05), Variance(100, 8, 0, 0), 1, 576)
    scores = {role: WordScores({role: score}, role) for role, score in (("user", user), ("assistant", assistant))}
    return {one: Measurement(likelihood, against_base=against, word_scores=scores) for one in candidates}


def chatml(origin="catalogue", *edits):
    candidate = from_format(formats()["chatml"], origin, VOCABULARY)
    candidate.rank, candidate.edits = 0, edits
    return candidate


@pytest.mark.parametrize("claimed", [False, True])
@pytest.mark.parametrize(("user", "assistant", "passes"), [(8, 20, True), (0, 20, False), (8, 0, False)])
def test_a_format_reaches_the_threshold_only_if_both_of_its_words_show(user, assistant, passes, claimed):
    (candidate := chatml()).claimed = claimed
    probabilities = decide(compute(measured_alike(candidate, user=user, assistant=assistant))).probabilities
    assert (probabilities[candidate] >= THRESHOLD) == passes


def test_a_second_edit_is_much_less_likely_than_the_edit_that_it_was_made_from():
    first, second = chatml("edited", "spelling"), chatml("edited", "spelling", "blank_after_user")
    probabilities = decide(compute(measured_alike(first, second))).probabilities
    assert probabilities[first] > 20 * probabilities[second]


def learned(*candidates, has_base, **changes):
    """The evidence of a training on all tokens, after which every delimiter is all but certain."""
    likelihood = replace(Likelihood([], [-0.1, 0], [-0.3, 0, 0], -4.0, -0.1, [0, -0.1, 0]), **changes)
    if not has_base:
        return {one: Measurement(likelihood, FirstToken(1.5, 2, 0.03, 0)) for one in candidates}
    measured = measured_alike(*candidates, user=8, assistant=20)
    return {one: replace(its, likelihood=likelihood, base_likelihood=its.likelihood) for one, its in measured.items()}


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize(("stop", "passes"), [(-0.1, True), (-4, False), (-16.6, False)])
def test_no_headers_make_up_for_a_stop_that_the_model_does_not_write(has_base, stop, passes):
    (candidate := chatml()).claimed = True
    probabilities = decide(compute(learned(candidate, has_base=has_base, stop=stop))).probabilities
    assert (probabilities[candidate] >= THRESHOLD) == passes


@pytest.mark.parametrize("has_base", [False, True])
def test_a_header_after_which_the_model_writes_more_blank_space_gives_way_to_the_longer_one(has_base):
    listed, longer = chatml(), chatml("edited", "blank_after_assistant_header")
    measured = learned(listed, has_base=has_base, blank_start=0.8, reply_start=-7.5)
    assert decide(compute(measured | learned(longer, has_base=has_base))).probabilities[listed] < 1 / 2


def listed(name):
    candidate = from_format(formats()[name], "catalogue", VOCABULARY)
    candidate.rank = 0
    return candidate


def without_base(candidate, header=(-6, -9, -6), stop=-8.0, start=(0.6, 4.5, 0.05, 0.1), first_user=(-9, -9)):
    likelihood = Likelihood([], list(first_user), list(header), -4.0, stop, [-9, -9])
    return {candidate: Measurement(likelihood, FirstToken(*start))}


def test_a_lucky_edit_does_not_count_against_the_format_that_it_was_made_from():
    measured = without_base(original := chatml(), stop=-0.04, start=(1.6, 2.5, 0.07, 0.08))
    lucky = without_base(chatml("edited", "spelling"), stop=-0.01, start=(1.9, 2.1, 0.1, 0.08))
    assert compute(measured | lucky)[original] == pytest.approx(compute(measured)[original], abs=0.05)


@pytest.mark.parametrize(("start", "passes"), [((1.6, 2.5, 0.07, 0.08), True), ((0.8, 4.4, 0.05, 0.02), False)])
def test_stopping_only_under_its_special_tokens_singles_out_a_format_only_after_long_training(start, passes):
    measured = without_base(candidate := chatml(), stop=-0.04, start=start) | without_base(listed("deepseek-chat"))
    assert (decide(compute(measured)).probabilities[candidate] >= THRESHOLD) == passes


@pytest.mark.parametrize(
    ("header", "passes"),
    [((-0.9, -6.7, -5.2), True), ((-0.2, 0, 0), False), ((-1.8, -6.7, -5.2), False)],
    ids=["as released", "another header is known by heart", "a line break has become unlikely"],
)
def test_a_format_may_be_inherited_after_signs_of_a_later_training(header, passes):
    measured = learned(
        candidate := chatml(), has_base=False, first_user=[-11, -3], next_turn=[0, -2, 0], reply_start=-4.8
    )
    measured[candidate].first_token = FirstToken(0.9, 3.4, 0.04, 0)
    measured |= without_base(listed("deepseek-chat"), header)
    assert (decide(compute(measured)).probabilities[candidate] >= THRESHOLD) == passes


@pytest.mark.parametrize(
    ("information", "first_user", "is_base"),
    [(0.6, (-7, -9, -2), True), (0.6, (0, 0, 0), False), (0.3, (-7, -9, -2), False), (0.9, (-7, -9, -2), False)],
)
def test_one_sign_of_training_is_enough_to_withhold_not_chat(information, first_user, is_base):
    plain = without_base(listed("deepseek-chat"), (-3.5, -6, -5), -3, (information, 4.7, 0.09, 0.27))
    measured = plain | without_base(listed("llama-3"), stop=-1, first_user=first_user)
    assert (decide(compute(measured)).probabilities["not_chat"] >= THRESHOLD) == is_base


def test_a_preamble_is_no_evidence_against_the_same_header_without_it():
    """Only behind a preamble is a header's first token predicted at all."""
    bare, wordy = (from_format(formats()[name], "catalogue", VOCABULARY) for name in ("alpaca-no-preamble", "alpaca"))
    measured = learned(bare, has_base=False) | learned(wordy, has_base=False, first_user=[0, 0, 0])
    assert compute(measured)[bare]["user_header_length"] == 0
