import pytest

from tests.support.commands import report


def delimiters(reading):
    return [token for token in reading["tokens"] if token["surprise"] is not None]


def test_a_mismatch_sets_the_true_format_beside_the_one_under_test(tiny_chatml):
    found = report("verify", tiny_chatml, "--template", "alpaca-no-preamble")
    leader, rival = found["contest"]["leader"], found["contest"]["rival"]
    assert (found["verdict"], leader["candidate"], rival["origin"]) == ("mismatch", "chatml", "given")
    assert leader["strength"] == pytest.approx(found["candidates"][0]["probability"])
    scored = "".join(token["text"] for token in delimiters(leader))
    assert scored == "<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n<|im_start|>user\n"
    surprise = [sum(token["surprise"] for token in delimiters(one)) for one in (leader, rival)]
    assert surprise[0] * 3 < surprise[1]
    assert "<|im_end|>" in [token["expected"] for token in delimiters(rival)]
