"""Fixes the faults that have one right answer. An edit is kept only when rendering shows that it changed what it
should, and no more.
"""

import json
import re
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap
from typing import Any

from chatplate.chat.checks import delimiter_fixes, probes
from chatplate.chat.checks.findings import CheckResult, Severity
from chatplate.chat.checks.generation_prompt import missing_generation_prompt
from chatplate.chat.checks.prober import TOTAL_SECONDS, Prober
from chatplate.chat.checks.suite import check_template
from chatplate.chat.checks.vocabulary import doubled_bos
from chatplate.chat.rendering import Chat
from chatplate.chat.template import with_plain_line_ends
from chatplate.chat.tokens import TokenTable
from chatplate.errors import TemplateError
from chatplate.files import BOM

MAX_EDITS = 16  # tried for one fault
# The findings that show only once a template's delimiters are right, so that a fix may uncover them.
_NEED_RIGHT_DELIMITERS = {
    "eos_mismatch",
    "end_of_turn_missing",
    "token_beyond_embeddings",
    "format_near_miss",
    "wrong_format_for_model",
}
_HIDDEN_BY = dict.fromkeys(
    ("invisible_characters", "control_token_not_in_vocab", "end_of_turn_missing"), _NEED_RIGHT_DELIMITERS
)
_PATH = r"""\b[A-Za-z_]\w*(?:\.\w+(?:\([^()]*\))?|\[[^\[\]]+\])*"""
_CONTENT = re.compile(
    r"""\b[A-Za-z_]\w*(?:\.content\b|\[["']content["']\]|\.get\(["']content["']\))(?!\s*is\s+(?:not\s+)?defined)"""
)
_FILLS_CONTENT = """\
{%- set filled = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set filled.messages = filled.messages + [dict(message, content=message.content or '')] -%}
{%- endfor -%}
{%- set messages = filled.messages %}
"""


@dataclass(frozen=True)
class Repair:
    """A template's source after its fixes."""

    source: str
    result: CheckResult  # of the fixed source
    fixed_codes: list[str]
    unchanged: int  # how many probe conversations render exactly as before
    changed: int  # and how many differ, each in just the way that a fix calls for


@dataclass(frozen=True)
class _Rule:
    edits: Callable[[Prober], Iterator[str]]
    is_right: Callable[[Prober, Prober, Chat], bool]  # whether a chat's new prompt is as it should be


def repair(source: str, tokenizer: TokenTable | None, ignored: Container[str] = ()) -> Repair:
    original, result, fixed_codes = source, check_template(source, tokenizer), []
    if any(finding.code in ("syntax_error", "template_limit", "sandbox_escape") for finding in result.findings):
        return Repair(source, result, [], 0, 0)
    deadline = time.monotonic() + TOTAL_SECONDS
    for code, rule in _RULES.items():
        if code not in ignored and any(finding.code == code for finding in result.findings):
            before = Prober(source, tokenizer)
            for edited in islice((edit for edit in rule.edits(before) if edit != source), MAX_EDITS):
                if time.monotonic() > deadline:
                    break
                if _renders_as_intended(rule, before, edited) and _is_better(
                    result, after := check_template(edited, tokenizer), code
                ):
                    source, result = edited, after
                    fixed_codes.append(code)
                    break
    if not fixed_codes:
        return Repair(source, result, [], len(probes.PROBES), 0)
    first, last = Prober(original, tokenizer), Prober(source, tokenizer)
    unchanged = sum(first.text(chat) == last.text(chat) for chat in probes.PROBES)
    return Repair(source, result, fixed_codes, unchanged, len(probes.PROBES) - unchanged)


def _renders_as_intended(rule: _Rule, before: Prober, edited: str) -> bool:
    try:
        after = Prober(edited, before.tokenizer)
        switched = ((chat, switch) for switch in before.switches for chat in probes.SWITCHED)
        return all(rule.is_right(before, after, chat) for chat in chain(probes.PROBES, starmap(before.under, switched)))
    except TemplateError:
        return False


def _is_better(before: CheckResult, after: CheckResult, code: str) -> bool:
    """Whether the finding has gone, or dropped from error to warning, and no new one has come."""
    old, new = ({finding.code: finding.severity for finding in result.findings} for result in (before, after))
    if code in new and (old[code], new[code]) != (Severity.ERROR, Severity.WARNING):
        return False
    allowed = old.keys() | _HIDDEN_BY.get(code, set())
    return all(one in allowed or severity == Severity.INFO for one, severity in new.items())


def _each_then_all(pattern: str | re.Pattern[str], replacement: str, source: str) -> Iterator[str]:
    for match in islice(re.finditer(pattern, source), MAX_EDITS - 2):
        yield source[: match.start()] + match.expand(replacement) + source[match.end() :]
    yield re.sub(pattern, replacement, source)


def _drop_a_bos(prober: Prober) -> Iterator[str]:
    yield from _each_then_all(r"\{\{-\s*bos_token\s*-\}\}\n?|\bbos_token\s*[+~]\s*", "", prober.source)
    yield from _each_then_all(r"\{\{-?\s*bos_token\s*-?\}\}\n?", "", prober.source)
    yield from _each_then_all(r"\bbos_token\b", "''", prober.source)
    if bos := next(filter(None, (doubled_bos(prober, chat) for chat in probes.PROBES)), None):
        yield from _each_then_all(re.escape(bos), "", prober.source)


def _has_one_bos_less(before: Prober, after: Prober, chat: Chat) -> bool:
    bos = re.escape(doubled_bos(before, chat) or "\0")
    return after.text(chat) == re.sub(rf"{bos}\s*({bos})", r"\1", before.text(chat))


def _add_generation_prompt(prober: Prober) -> Iterator[str]:
    # A block that some variable switches on would then write it a second time.
    conditions = re.findall(r"\{%[^%]*add_generation_prompt[^%]*%\}", prober.source)
    is_gated = any(
        re.search(r"add_generation_prompt\s+(and|or)\b|\b(and|or)\s+add_generation_prompt", one) for one in conditions
    )
    if (header := missing_generation_prompt(prober)) and not is_gated:
        literal = json.dumps(header, ensure_ascii=False)
        block = "if add_generation_prompt -%}\n    {{- " + literal + " -}}\n{%- endif -%}\n"
        yield prober.source.rstrip("\n") + "\n{%- " + block
        yield prober.source.removesuffix("\n") + "{% " + block


def _has_generation_prompt(before: Prober, after: Prober, chat: Chat) -> bool:
    is_prompt = chat.add_generation_prompt and before.text(chat)
    return after.text(chat) == before.text(chat) + ((missing_generation_prompt(before) or "") if is_prompt else "")


def _keep_non_ascii(prober: Prober) -> Iterator[str]:
    alone = re.sub(r"tojson\(\s*(?:ensure_ascii\s*=\s*)?(?:[Tt]rue|1)\s*\)", "tojson", prober.source)
    yield re.sub(r"(ensure_ascii\s*=\s*|tojson\(\s*)(?:[Tt]rue|1)\b", r"\1false", alone)
    yield re.sub(r"(ensure_ascii\s*=\s*)[^,()]+", r"\1false", prober.source)


def _is_unescaped(before: Prober, after: Prober, chat: Chat) -> bool:
    return after.text(chat) == re.sub(r"\\u([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), before.text(chat))


def _pass_string_arguments(prober: Prober) -> Iterator[str]:
    value = rf"(?:{_PATH}|\([^()]*\))(?:\s*\|\s*default\([^()]*\))?"
    encoded = rf"(?<![\w.\])])({value})\s*\|\s*tojson\b(?:\([^()]*\))?"
    yield from _each_then_all(encoded, r"(\1 if \1 is string else \g<0>)", prober.source)


def _matches_for_string_arguments(before: Prober, after: Prober, chat: Chat) -> bool:
    if chat is probes.STRING_ARGUMENTS:
        return "".join(after.text(chat).split()) == "".join(before.text(probes.CALL).split())
    return after.text(chat) == before.text(chat)


def _fill_null_content(prober: Prober) -> Iterator[str]:
    yield from _each_then_all(_CONTENT, r"(\g<0> or '')", prober.source)
    yield _FILLS_CONTENT + prober.source


def _matches_for_null_content(before: Prober, after: Prober, chat: Chat) -> bool:
    messages: list[Any] = [message | {"content": message["content"] or ""} for message in chat.messages]
    return after.text(chat) == before.text(chat if messages == chat.messages else replace(chat, messages=messages))


_RULES = {
    "invisible_characters": _Rule(
        lambda prober: iter([prober.source.removeprefix(BOM)]),
        lambda before, after, chat: after.text(chat).lstrip() == before.text(chat).removeprefix(BOM).lstrip(),
    ),
    "crlf_line_endings": _Rule(
        lambda prober: iter([with_plain_line_ends(prober.source).replace("\\r\\n", "\\n").replace("\\r", "\\n")]),
        lambda before, after, chat: after.text(chat) == with_plain_line_ends(before.text(chat)),
    ),
    "double_bos": _Rule(_drop_a_bos, _has_one_bos_less),
    "control_token_not_in_vocab": _Rule(delimiter_fixes.respell, delimiter_fixes.is_respelt),
    "end_of_turn_missing": _Rule(delimiter_fixes.close_turns, delimiter_fixes.only_closes_turns),
    "generation_prompt_ignored": _Rule(_add_generation_prompt, _has_generation_prompt),
    "non_ascii_escaped": _Rule(_keep_non_ascii, _is_unescaped),
    "tool_args_double_encoded": _Rule(_pass_string_arguments, _matches_for_string_arguments),
    "content_none": _Rule(_fill_null_content, _matches_for_null_content),
}
FIXABLE = frozenset(_RULES)
