"""A unified diff of two sources."""

from difflib import Match, SequenceMatcher

WINDOW_LINES = 200
SURE_LINES = 20  # a shorter match may be a block that merely recurs


class HalvingMatcher(SequenceMatcher[str]):
    """A faster SequenceMatcher for long texts: it splits at a match near the middle, which halves each search."""

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        if ahi and ahi - alo > 2 * WINDOW_LINES:
            start = (alo + ahi - WINDOW_LINES) // 2
            if (match := super().find_longest_match(start, start + WINDOW_LINES, blo, bhi)).size >= SURE_LINES:
                return match
        return super().find_longest_match(alo, ahi, blo, bhi)


def source_diff(old: str, new: str, old_name: str, new_name: str) -> str:
    before, after, lines = old.split("\n"), new.split("\n"), list[str]()
    for hunk in HalvingMatcher(None, before, after).get_grouped_opcodes():
        lines.append(f"@@ -{_span(hunk[0][1], hunk[-1][2])} +{_span(hunk[0][3], hunk[-1][4])} @@")
        for tag, start, end, new_start, new_end in hunk:
            lines += [(" " if tag == "equal" else "-") + line for line in before[start:end]]
            lines += [] if tag == "equal" else ["+" + line for line in after[new_start:new_end]]
    return "\n".join([f"--- {old_name}", f"+++ {new_name}", *lines]) if lines else ""


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"
