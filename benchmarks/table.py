"""The results as Markdown, and their place in docs/performance.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
START, END = "<!-- python -m benchmarks --write -->", "<!-- end of the written part -->"
HEADING = "| Task | Input | Time | MB | Peer | Its time | Its MB | Times as fast |\n" + "|---" * 8 + "|"
AIM = 2


def line(row, ours, theirs):
    """A row of the table. `ours` and `theirs` hold a timing for each size."""
    ratios = (peer.seconds / own.seconds for own, peer in zip(ours, theirs, strict=True))
    shown = " / ".join(f"**{_number(ratio)}**" if ratio >= AIM else _number(ratio) for ratio in ratios)
    sizes = " / ".join(f"{size:,}" for size in row.sizes)
    return f"| {' | '.join([row.name, f'{sizes} {row.unit}', *_side(ours), row.peer_name, *_side(theirs), shown])} |"


def _number(value):
    """Rounds down, so that 1.99 never reads as 2."""
    digits = 0 if value >= 10 else 1 if value >= 1 else 2
    return f"{int(value * 10**digits) / 10**digits:,.{digits}f}"


def _side(timings):
    scale, unit = (1, "s") if max(one.seconds for one in timings) >= 1 else (1000, "ms")
    times = " / ".join(f"{float(f'{one.seconds * scale:.2g}'):g}" for one in timings)
    return [f"{times} {unit}", f"{timings[-1].peak_bytes / 1e6:,.0f}"]


def write(text):
    page = PAGE.read_text(encoding="utf-8")
    page, count = re.subn(f"{START}.*{END}", lambda _: f"{START}\n{text}\n{END}", page, flags=re.DOTALL)
    assert count == 1, f"{PAGE} has lost its markers"
    PAGE.write_text(page, encoding="utf-8")
