import pytest

from chatplate.chat.catalogue import find_template
from chatplate.report import VERIFIER_VERSION, CandidateResult, Report
from chatplate_workers.cli.report_view import show


@pytest.mark.parametrize(
    ("verdict", "line"), [("verified", "Confidence   >99%"), ("inconclusive", "Best format  >99%")]
)
def test_the_terminal_shows_the_confidence_and_only_the_features_that_were_measured(capsys, verdict, line):
    candidates = [CandidateResult(name="chatml", origin="catalogue", probability=0.999, mutual_information=2.5)]
    fields = {"template": find_template("chatml"), "reasons": ["Because."], "verifier_version": VERIFIER_VERSION}
    show(Report(model="m", verdict=verdict, confidence=0.999, candidates=candidates, **fields))
    lines = capsys.readouterr().out.splitlines()
    assert line in lines
    table = [["FORMAT", "PROBABILITY", "MI", "AGAINST", "IT"], ["chatml", ">99%", "2.50", "-"]]
    assert [words for words in map(str.split, lines) if words[:1] in (["FORMAT"], ["chatml"])] == table
