"""The results as Markdown, and their place in docs/performance.md."""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import Row, Timing, grows_too_fast

PAGE = Path(__file__).parents[1] / "docs/performance.md"
START, END = "<!-- python -m benchmarks --write -->", "<!-- end of the written part -->"
HEADINGS = ["Feature", "Input", "Time", "MB", "Peer", "Its time", "Its MB", "Times as fast"]
AIM = 2


@dataclass(frozen=True)
class Result:
    row: Row
    ours: list[Timing] | None  # None for a side that needs something which is not installed
    theirs: list[Timing] | None

    @property
    def ratios(self):
        pairs = zip(self.ours, self.theirs, strict=True) if self.ours and self.theirs else []
        return [theirs.seconds / ours.seconds for ours, theirs in pairs]

    @property
    def is_steep(self):
        return bool(self.ours) and grows_too_fast(self.row.sizes, [one.seconds for one in self.ours])

    def line(self):
        row = self.row
        peer = [row.peer_name, *_side(self.theirs)] if row.peer else [""] * 3
        ratios = " / ".join(f"**{_number(ratio)}**" if ratio >= AIM else _number(ratio) for ratio in self.ratios)
        sizes = " / ".join(f"{size:,}" for size in row.sizes)
        return _line(
            [row.name, row.unit if row.sizes == (1,) else f"{sizes} {row.unit}", *_side(self.ours), *peer, ratios]
        )


def _number(value):
    """Cut down, so that 1.99 never reads as 2."""
    digits = 0 if value >= 10 else 1 if value >= 1 else 2 if value >= 0.1 else 3
    return f"{int(value * 10**digits) / 10**digits:,.{digits}f}"


def _side(timings):
    if not timings:
        return ["not run", ""]
    scale, unit = (1, "s") if max(one.seconds for one in timings) >= 1 else (1000, "ms")
    times = " / ".join(f"{float(f'{one.seconds * scale:.2g}'):g}" for one in timings)
    return [f"{times} {unit}", f"{timings[-1].peak_bytes / 1e6:,.0f}"]


def _line(cells):
    return f"| {' | '.join(cells)} |"


def heading():
    return f"{_line(HEADINGS)}\n{'|---' * len(HEADINGS)}|"


def growth(results):
    steep = "; ".join(one.row.name for one in results if one.is_steep)
    return f"**These grow faster than their input: {steep}.**" if steep else "No row grows faster than its input."


def write(text):
    page = PAGE.read_text(encoding="utf-8")
    page, count = re.subn(f"{START}.*{END}", lambda _: f"{START}\n{text}\n{END}", page, flags=re.DOTALL)
    assert count == 1, f"{PAGE} has lost its markers"
    PAGE.write_text(page, encoding="utf-8")
