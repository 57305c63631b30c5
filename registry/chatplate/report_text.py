"""A report's numbers and names in words, the same in the terminal, on the dashboard and in a pull request."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from chatplate.report import CandidateResult


def percent(probability: float) -> str:
    """Formats a probability, which is never rounded to 0% or 100%."""
    return ">99%" if probability >= 0.995 else f"{probability:.0%}" if probability >= 0.01 else "<1%"


def origin_label(origin: str) -> str:
    """The word that users see for an origin: the stored value `dictated` is shown as `extracted`."""
    return "extracted" if origin == "dictated" else origin


class Column(NamedTuple):
    field: str
    heading: str
    meaning: str = ""
    format: Callable[[float], str] = "{:.1f}".format

    def text(self, candidate: CandidateResult) -> str | None:
        value = getattr(candidate, self.field)
        return None if value is None else self.format(value)


_COLUMNS = (
    Column("probability", "Probability", "", percent),
    Column("alignment", "Alignment", "Alignment is the gradient alignment with the base model, a cosine times 100."),
    Column(
        "mutual_information",
        "MI",
        "MI is the mutual information between the user's message and the reply's first token, in nats.",
        "{:.2f}".format,
    ),
    Column("score", "Delimiters", "Delimiters and end of turn are log-probabilities, where 0 is certain."),
    Column("end_of_turn", "End of turn"),
    Column("imprint", "Weight delta", "Weight delta is its alignment with the delimiters, where 1 is ordinary text."),
)


def columns_of(candidates: Sequence[CandidateResult]) -> list[Column]:
    """The table's columns that hold a value, which depends on the verifier's version and on a base model."""
    return [column for column in _COLUMNS if any(map(column.text, candidates))]
