"""What a model card says of the prompt format. A card can be wrong, so this yields claims and nothing more."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap
from textwrap import dedent

from chatplate.chat.formats import ChatFormat, split_turns
from chatplate.chat.shape import Shape
from chatplate.chat.trainer_configs import AXOLOTL_KEY, read_trainer_claims

MAX_EXAMPLE_CHARS = 4000
MAX_EXAMPLES = 200
MAX_EXAMPLE_STRINGS = 1000  # a block of code holds many
MAX_PROMPTS = 4
MIN_DELIMITER_CHARS = 10  # shorter ones turn up in any text

_FENCE = re.compile(r"^[ \t]*(```|~~~)[^\n`]*\n(.{0,20000}?)\n[ \t]*\1", re.MULTILINE | re.DOTALL)
_STRING = re.compile(r'"""(.*?)"""|\'\'\'(.*?)\'\'\'|"((?:[^"\\\n]|\\.)*)"|\'((?:[^\'\\\n]|\\.)*)\'', re.DOTALL)
_CODE = re.compile(
    r"""^[ \t]*(?:import |from \w+ import|(?:\w+ ?= ?(?:[\w.]*\()?|[\w.]+\(|return )\s*[fr]?["'])""", re.MULTILINE
)
# What joins two strings into one: nothing, a plus, or a variable between two of those.
_JOINT = re.compile(r"[\s\\]*(?:\+\s*(?:([\w.]+)\s*\+\s*)?)?[fr]?")
_INLINE = re.compile(r"`([^`\n]{8,400})`")
# {prompt}, {{ user_message }}, <your question here>, [instruction]. A bare <user> or [INST] is a delimiter.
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
        """Whether it shows this shape, apart from BOS, a system turn's text and trailing blank space."""
        if self.before_system is None:
            opening = _bare(self.opening, bos)
            same_opening = opening == _bare(shape.opening, bos)
            if (system := _system_delimiters(shape, bos)) and not shape.default_system_prompt:
                same_opening |= opening.startswith(system[0]) and opening.endswith(system[1])
        else:
            before, after = shape.system or (None, None)
            shown = (_bare(self.before_system, bos), self.opening)
            same_opening = before is not None and (_bare(before, bos), after) == shown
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
    trainer_formats: list[str] = field(default_factory=list)  # the catalogue formats that a trainer's config names
    trainer_keeps_parent: bool = False  # by that config, it was trained with its base model's template

    def described(self, shapes: Iterable[Shape], bos: str) -> set[Shape]:
        """The shapes that its prompts describe. With no prompt, those that account for most of a worked example."""
        if self.prompts:
            return {shape for shape in shapes if any(prompt.describes(shape, bos) for prompt in self.prompts)}
        covered = {shape: max((_covered(one, shape, bos) for one in self.examples), default=0) for shape in shapes}
        most = max(covered.values(), default=0)
        return {shape for shape, length in covered.items() if length == most > 0}

    def names(self, format_name: str) -> bool:
        name = re.escape(format_name.removesuffix("-bos").removesuffix("-no-preamble")).replace(r"\-", "[ -]?")
        kind = r"(?:(?:prompt|chat|instruction)[ _-]?)?(?:format|template)"
        return bool(re.search(rf"\b{name}\W{{1,4}}{kind}\b|{kind}[:*` \n]{{1,6}}{name}(?![\w-])", self.prose))


def read_claims(body: str, prompt_template: object = None) -> CardClaims:
    """Reads a card's text and the `prompt_template` of its metadata."""
    declared = [prompt_template.replace("\r\n", "\n")] if isinstance(prompt_template, str) else []
    body = body.replace("\r\n", "\n")
    blocks = [dedent(match[2]) for match in _FENCE.finditer(body)]
    prose = _FENCE.sub("", body)
    snippets = [*declared, *blocks, *_INLINE.findall(prose)][:MAX_EXAMPLES]
    trainer = read_trainer_claims(snippets, prose)
    examples = list(dict.fromkeys(_examples(snippets)))[:MAX_EXAMPLE_STRINGS]
    prompts = [*starmap(_trainer_prompt, trainer.custom_prompts), *filter(None, map(_parse_prompt, examples))]
    return CardClaims(
        prompts=list(dict.fromkeys(prompts))[:MAX_PROMPTS],
        examples=examples,
        prose="\n".join([prose, *(f"format: {text}" for text in declared)]).lower(),
        trainer_formats=trainer.formats,
        trainer_keeps_parent=trainer.keeps_parent,
    )


def _bare(text: str, bos: str) -> str:
    return text.removeprefix(bos).removeprefix("<s>").lstrip()


def _system_delimiters(shape: Shape, bos: str) -> tuple[str, str] | None:
    """The text around a system message. None if it cannot be told from a preamble or a user's message."""
    before, after = shape.system or ("", "")
    before = _bare(before, bos)
    return (before, after) if before and before != _bare(shape.opening, bos) else None


def _covered(example: str, shape: Shape, bos: str) -> int:
    """How many characters of a worked example the shape accounts for. Zero unless it shows a whole prompt."""
    opening, header = _bare(shape.opening, bos), shape.header.rstrip()
    if not opening or len(opening + header) < MIN_DELIMITER_CHARS or header not in example.partition(opening)[2]:
        return 0
    system = _system_delimiters(shape, bos) or ()
    others = (shape.closing.strip(), shape.between, *(system if all(part in example for part in system) else ()))
    return len(opening + header) + sum(len(part) for part in others if part in example)


def _trainer_prompt(opening: str, header: str) -> CardPrompt:
    # axolotl tokenizes the reply apart, so a sentencepiece tokenizer may add the space that the header lacks.
    return CardPrompt(opening, None, header, is_open_ended=header == header.rstrip(), after_reply="{eos}")


def _examples(blocks: Iterable[str]) -> Iterator[str]:
    for block in blocks:
        if len(block) > MAX_EXAMPLE_CHARS or "{%" in block or AXOLOTL_KEY.search(block):
            continue
        texts = _strings(block) if _CODE.search(block) else [block]
        yield from (text.replace("\\n\n", "\n").replace("\\n", "\n") for text in texts)


def _strings(code: str) -> list[str]:
    """Python's string literals, joined where the code joins them."""
    strings: list[str] = []
    end = 0
    for match in _STRING.finditer(code):
        text = re.sub(r"""\\\n|\\(?=["'])""", "", "".join(match.groups("")))
        if strings and (joint := _JOINT.fullmatch(code, end, match.start())):
            strings[-1] += (f"{{{joint[1]}}}" if joint[1] else "") + text
        else:
            strings.append(text)
        end = match.end()
    return strings


def _first_opening(opening: str, header: str) -> str:
    """Drops the exchanges that an example spells out before its placeholder."""
    first, found, later = opening.partition(header.strip())
    if not found:
        return opening
    # Both user turns open alike, so the longest ending of the last that the first holds too is that opening.
    shared = next((later[start:] for start in range(len(later)) if later[start:] in first), "")
    return first[: first.index(shared) + len(shared)] if shared.strip() else opening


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
    opening = _first_opening(gaps[0], gaps[1])
    if len(roles) == 1:
        return CardPrompt(opening, before_system, gaps[1].rstrip(), is_open_ended=True, after_reply="")
    return CardPrompt(opening, before_system, gaps[1], is_open_ended=False, after_reply=gaps[2])
