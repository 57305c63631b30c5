"""What a model card says of the prompt format. A card can be wrong, so this yields claims and nothing more."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import dedent

from chatplate.chat.formats import ChatFormat, split_turns
from chatplate.chat.shape import Shape

MAX_EXAMPLE_CHARS = 4000
MAX_EXAMPLES = 200
MAX_PROMPTS = 4

_FENCE = re.compile(r"^[ \t]*(```|~~~)[^\n`]*\n(.{0,20000}?)\n[ \t]*\1", re.MULTILINE | re.DOTALL)
_STRING = re.compile(r'"""(.*?)"""|\'\'\'(.*?)\'\'\'|"((?:[^"\\\n]|\\.)*)"|\'((?:[^\'\\\n]|\\.)*)\'', re.DOTALL)
_INLINE = re.compile(r"`([^`\n]{8,400})`")
# {prompt}, {{ user_message }}, <your question here>, [instruction]. A bare <user> or [INST] is a marker.
_PLACEHOLDER = re.compile(
    r"\$?\{\{? {0,4}([\w. -]{1,40}?) {0,4}\}?\}"
    r"|[<\[]((?:[A-Za-z]+[ _]){0,4}(?:prompt|message|question|instruction|input|query|response|answer|reply)"
    r"(?:[ _][a-z]+){0,2})[>\]]"
)
_ROLE_WORDS = {
    "system": r"system|^sys",
    "assistant": r"response|answer|reply|output|completion|assistant|bot|model",
    "user": r"prompt|instruction|question|query|user|input|human|message|text",
}


@dataclass(frozen=True)
class CardPrompt:
    """One exchange as the card writes it."""

    opening: str  # before the user's message; after the system message when there is one
    before_system: str | None
    header: str
    is_open_ended: bool  # it stops where the reply would start, so its last blank space is unknown
    after_reply: str

    def describes(self, shape: Shape, bos: str) -> bool:
        """Exactly, but for BOS and the blank space that a card cannot show."""

        def bare(text: str) -> str:
            return text.removeprefix(bos).removeprefix("<s>").lstrip()

        if self.before_system is None:
            same_opening = bare(self.opening) == bare(shape.opening)
        else:
            before, after = shape.system or (None, None)
            same_opening = before is not None and (bare(before), after) == (
                bare(self.before_system),
                self.opening,
            )
        header = shape.header.rstrip() if self.is_open_ended else shape.header
        return same_opening and header == self.header

    def formats(self, bos: str) -> Iterator[ChatFormat]:
        preamble, system = "", ("", "\n\n")
        user = self.opening.removeprefix(bos) if bos.strip() else self.opening
        if self.before_system is not None:
            closing, user = split_turns(self.opening)
            system = (self.before_system.removeprefix(bos), closing)
        elif worded := re.fullmatch(r"((?:\S+\s+){4,}\S*[.!:])(\s+)(\S.*)", user, re.DOTALL):
            preamble, system, user = worded[1], ("", worded[2]), worded[3]
        user_closing, header = split_turns(self.header)
        closing = self.after_reply.partition(user.strip() or "\0")[0]
        if not closing.strip():
            closing = user_closing if user_closing.strip() else "{eos}" + closing
        for blank in ("\n", " ", "") if self.is_open_ended else ("",):
            yield ChatFormat(
                name="card",
                system=system,
                preamble=preamble,
                user=(user, user_closing),
                assistant=(header + blank, closing),
            )


@dataclass(frozen=True)
class CardClaims:
    prompts: list[CardPrompt]
    examples: list[str]  # code, which may show a real chat in the format
    prose: str

    def shows(self, user_header: str, header: str) -> bool:
        user_header, header = user_header.strip(), header.rstrip()
        if not user_header or len(user_header + header) < 10:
            return False
        return any(header in example.partition(user_header)[2] for example in self.examples)

    def names(self, format_name: str) -> bool:
        name = re.escape(format_name.removesuffix("-bos").removesuffix("-no-preamble")).replace(r"\-", "[ -]?")
        kind = r"(?:(?:prompt|chat|instruction)[ _-]?)?(?:format|template)"
        return bool(re.search(rf"\b{name}\W{{1,4}}{kind}\b|{kind}[:*` \n]{{1,6}}{name}(?![\w-])", self.prose))


def read_claims(body: str, prompt_template: object = None) -> CardClaims:
    """From a card's text and the `prompt_template` of its metadata."""
    declared = [prompt_template] if isinstance(prompt_template, str) else []
    blocks = [dedent(match[2]) for match in _FENCE.finditer(body)]
    prose = _FENCE.sub("", body)
    examples = list(_examples([*declared, *blocks, *_INLINE.findall(prose)][:MAX_EXAMPLES]))
    prompts = list(dict.fromkeys(filter(None, map(_parse_prompt, examples))))[:MAX_PROMPTS]
    return CardClaims(prompts, examples, "\n".join([prose, *(f"format: {text}" for text in declared)]).lower())


def _examples(blocks: Iterable[str]) -> Iterator[str]:
    for block in blocks:
        if len(block) > MAX_EXAMPLE_CHARS or "{%" in block:
            continue
        is_code = re.search(r"""^[ \t]*(?:import |from \w+ import|\w+ ?= ?\(?\s*[fr]?["'])""", block, re.MULTILINE)
        texts = ["".join(groups) for groups in _STRING.findall(block)] if is_code else [block]
        yield from (text.replace("\\n\n", "\n").replace("\\n", "\n") for text in texts)


def _parse_prompt(example: str) -> CardPrompt | None:
    roles, gaps, end = [], [], 0
    for match in _PLACEHOLDER.finditer(example):
        name = (match[1] or match[2]).lower()
        if role := next((role for role, words in _ROLE_WORDS.items() if re.search(words, name)), None):
            roles.append(role)
            gaps.append(example[end : match.start()])
            end = match.end()
    gaps.append(example[end:])
    before_system = gaps.pop(0) if roles[:1] == ["system"] else None
    roles = roles[before_system is not None :]
    if roles[:2] not in (["user"], ["user", "assistant"]) or not gaps[1].strip():
        return None
    if len(roles) == 1:
        return CardPrompt(gaps[0], before_system, gaps[1].rstrip(), is_open_ended=True, after_reply="")
    return CardPrompt(gaps[0], before_system, gaps[1], is_open_ended=False, after_reply=gaps[2])
