"""Finds the rows of a training set that spoil training, and sums up its lengths."""

import os
import sqlite3
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from pydantic import BaseModel

from chatplate.chat.cached_encoder import CachedEncoder, Encoded, Span
from chatplate.chat.checks.data_chats import ChatChecker, marks_loss
from chatplate.chat.checks.data_losses import RowFault
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.datasets import Dataset, Numbered, render_chats
from chatplate.chat.rendering import Chat, choose_template
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError, TemplateLimitError

BATCH_CHATS = 256
MAX_CAUSES = 50
MAX_TIMEOUTS = 3
SHOWN_ROWS = 10

_OTHER_TEMPLATE = "Fix or drop these rows, or use a template that writes them."
_ERRORS = {
    "data_row_fails": _OTHER_TEMPLATE,
    "data_text_lost": _OTHER_TEMPLATE,
    "data_no_reply": "Add the replies, or drop these rows.",
    "data_empty_reply": "Write the replies, or drop these rows.",
    "data_no_loss": "Drop these rows, or bring a reply into the loss and within the context length.",
    "data_reply_cut_off": "Shorten or drop these rows, or train with a longer context.",
    "data_control_token": "Remove it from the text: the template writes the control tokens.",
    "data_not_text": "Give the content as a string.",
}
_WARNINGS = {
    "data_reasoning_lost": _OTHER_TEMPLATE,
    "data_role_unusual": "Use the roles system, user, assistant and tool.",
    "data_ends_without_reply": "Add the reply, or remove the last message.",
    "data_content_unchecked": "See with `chatplate render` that the template writes it as you mean.",
    "data_duplicate": "Drop these rows, unless they are meant to count twice.",
}


class TokenSummary(BaseModel):
    total: int
    shortest: int
    median: int
    percentile_95: int
    longest: int
    kept: int  # within the context length
    in_loss: int  # of those that are kept
    loss_share: float
    loss_is_marked: bool  # by the template's `generation` blocks; otherwise the replies are taken for it


class DataSummary(BaseModel):
    chats: int  # those that were tried
    rows_with_errors: int
    max_length: int | None
    tokens: TokenSummary | None  # None with no tokenizer


DataCheck = Callable[[Mapping[str, str], TokenTable | None], tuple[list[Finding], DataSummary]]


class _CheckedChat(NamedTuple):
    number: int
    faults: set[RowFault]
    prompt: str | None  # None if it failed
    spans: Sequence[Span]


def check_dataset(
    dataset: Dataset, max_length: int | None, templates: Mapping[str, str], table: TokenTable | None
) -> tuple[list[Finding], DataSummary]:
    """Checks every row. Returns a finding for each cause, with the numbers of its rows, and a summary."""
    encoder = CachedEncoder(table.load_encoder()) if table and table.load_encoder else None
    if max_length and not encoder:
        raise InvalidInputError("--max-length needs a tokenizer.json. Name a model that has one with --tokenizer.")
    chats = dataset.chats(Chat([], variables=table.special_tokens if table else {}))
    rows = (list(group) for _, group in groupby(_check_chats(templates, table, chats.numbered), itemgetter(0)))
    numbers: dict[RowFault, array[int]] = defaultdict(lambda: array("q"))
    lengths, tried, faulty = _Lengths(max_length), 0, 0
    with closing(_Duplicates()) as duplicates:
        while batch := list(islice(rows, BATCH_CHATS)):
            duplicates.add(batch)
            if encoder:
                written = [one for row in batch for one in row if one.prompt is not None]
                for one, encoded in zip(written, encoder.encode([one.prompt or "" for one in written]), strict=True):
                    lengths.add(one, encoded)
            for row in batch:
                faults, has_room = {fault for one in row for fault in one.faults}, len(numbers) < MAX_CAUSES
                for fault in {one if has_room or one in numbers else (one[0], "Other causes.") for one in faults}:
                    numbers[fault].append(row[0].number)
                tried, faulty = tried + len(row), faulty + any(code in _ERRORS for code, _ in faults)
        if repeats := duplicates.rows():
            numbers["data_duplicate", "An earlier row has the same prompt."] = repeats
    place = f"{dataset.name}, {'line' if chats.unit == 'line' else 'row'}"
    findings = [_finding(*fault, place, numbers[fault].tolist()) for fault in sorted(numbers)]
    if chats.unit == "line" and os.path.isfile(dataset.files[0]):  # for annotations in CI
        for finding in findings:
            finding.file, finding.line = dataset.files[0], min(finding.rows or [1])
    tokens = lengths.summary(any(map(marks_loss, templates.values())))
    return findings, DataSummary(chats=tried, rows_with_errors=faulty, max_length=max_length, tokens=tokens)


def _check_chats(
    templates: Mapping[str, str], table: TokenTable | None, chats: Iterator[Numbered]
) -> Iterator[_CheckedChat]:
    checker_for, timeouts = cache(lambda source: ChatChecker(source, table)), 0
    for number, chat, output in render_chats(templates, None, chats):
        faults, spans = set[RowFault](), list[Span]()
        if chat and chat.messages:
            source = choose_template(templates, None, has_tools=chat.tools is not None)
            faults, spans = checker_for(source).check(chat, output)
        if output.error and all(code != "data_not_text" for code, _ in faults):  # which says it better
            faults.add(("data_row_fails", str(output.error)))
        timeouts += isinstance(output.error, TemplateLimitError) and output.error.limit == "time"
        if timeouts == MAX_TIMEOUTS:
            faults.add(("data_row_fails", f"No later row was tried, after {timeouts} ran out of time."))
        yield _CheckedChat(number, faults, None if output.error else output.text, spans)
        if timeouts == MAX_TIMEOUTS:
            return


def _finding(code: str, cause: str, place: str, rows: list[int]) -> Finding:
    more = f" and {len(rows) - SHOWN_ROWS:,} more" if len(rows) > SHOWN_ROWS else ""
    return Finding(
        code=code,
        severity=Severity.WARNING if code in _WARNINGS else Severity.ERROR,
        message=f"{place}{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:SHOWN_ROWS]))}{more}: {cause}",
        remedy=_WARNINGS.get(code) or _ERRORS[code],
        rows=rows,
    )


class _Lengths:
    def __init__(self, max_length: int | None) -> None:
        self.counts: Counter[int] = Counter()  # of the chats of each length
        self._max_length, self._kept, self._in_loss = max_length, 0, 0

    def add(self, chat: _CheckedChat, encoded: Encoded) -> None:
        """Counts a chat's tokens, and adds the faults that truncation at `max_length` causes."""
        kept, ranges = min(len(encoded), self._max_length or len(encoded)), encoded.token_ranges(chat.spans)
        in_loss = sum(min(one.stop, kept) - one.start for one in ranges if one.start < kept)
        self.counts[len(encoded)] += 1
        self._kept, self._in_loss = self._kept + kept, self._in_loss + in_loss
        if ranges and not in_loss:
            chat.faults.add(("data_no_loss", f"No token is in the loss: every reply is cut off at {kept:,} tokens."))
        elif ranges and ranges[-1].stop > kept:
            chat.faults.add(("data_reply_cut_off", f"A reply is cut off at {kept:,} tokens, so its end is not learnt."))

    def summary(self, is_marked: bool) -> TokenSummary | None:
        if not (lengths := sorted(self.counts)):
            return None
        ranks = list(accumulate(map(self.counts.__getitem__, lengths)))
        median, percentile = (lengths[bisect_left(ranks, share * ranks[-1])] for share in (0.5, 0.95))
        return TokenSummary(
            total=sum(length * count for length, count in self.counts.items()),
            shortest=lengths[0],
            median=median,
            percentile_95=percentile,
            longest=lengths[-1],
            kept=self._kept,
            in_loss=self._in_loss,
            loss_share=self._in_loss / max(self._kept, 1),
            loss_is_marked=is_marked,
        )


class _Duplicates:
    """Finds repeated rows by a hash of their prompts, kept in a temporary file so that memory stays flat."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, hash INTEGER)")

    def add(self, rows: Iterable[list[_CheckedChat]]) -> None:
        prompts = ((row[0].number, tuple(one.prompt for one in row)) for row in rows)
        hashes = [(number, hash(texts)) for number, texts in prompts if None not in texts]
        self._table.executemany("INSERT INTO rows VALUES (?, ?)", hashes)

    def rows(self) -> "array[int]":
        """The numbers of the rows that repeat an earlier one."""
        query = "SELECT number FROM rows WHERE number NOT IN (SELECT min(number) FROM rows GROUP BY hash) ORDER BY 1"
        return array("q", (number for (number,) in self._table.execute(query)))

    def close(self) -> None:
        self._table.close()
