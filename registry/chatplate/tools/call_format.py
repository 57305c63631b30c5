"""How a model writes tool calls, as data. The grammar, the parser and the response template all follow from it."""

import re
from typing import Literal

from pydantic import BaseModel

from chatplate.chat.formats import DELIMITER, Delimiters

NAME, ID, INDEX, ARGUMENTS = SLOTS = ("{{name}}", "{{id}}", "{{index}}", "{{arguments}}")
SLOT = re.compile(f"({'|'.join(map(re.escape, SLOTS))})")


class Notation(BaseModel, frozen=True):
    """How values are spelled. The defaults are JSON's."""

    quote: str = '"'
    escapes: bool = True  # false where a string stands between its quotes as it is
    quotes_keys: bool = True
    item_separator: str = ", "
    key_separator: str = ": "
    is_indented: bool = False
    true: str = "true"
    false: str = "false"
    null: str = "null"

    @property
    def is_json(self) -> bool:
        spelling = (self.quote, self.escapes, self.quotes_keys, self.true, self.false, self.null)
        return spelling == ('"', True, True, "true", "false", "null")


class Pairs(BaseModel, frozen=True):
    """Arguments that are written one by one, in tags or in call syntax: lead, pair, joiner, pair ..., trail."""

    lead: str
    joiner: str
    trail: str
    empty: str  # in place of all that, when there are no arguments
    text: Delimiters  # between a key and a string, and after the string
    other: Delimiters  # the same for any other value
    escapes_text: bool = False
    list_notation: Notation = Notation()  # for an argument that is a list; one template has another for objects
    constants: tuple[str, str, str] = ("true", "false", "null")  # as whole arguments


class CallFormat(BaseModel, frozen=True):
    """A reply is: reasoning, text, then opening, call, separator, call ..., closing, end."""

    opening: str
    call: str  # with slots for the name and the arguments, and perhaps an id or an index
    separator: str | None  # None when a turn holds one call at most
    closing: str
    end: str = ""  # the delimiter that ends a turn of calls, where it is known
    pairs: Pairs | None = None  # None when the arguments are one JSON object
    notation: Notation = Notation()
    sorts_keys: bool = False
    header: str = ""  # what the prompt ends with before a reply
    reasoning: Delimiters | None = None
    text: Delimiters = ("", "")  # around a reply's text
    takes_string_arguments: bool = False  # the template wants a past call's arguments as a JSON string

    @property
    def shape(self) -> Literal["json", "name_then_json", "tags", "call_syntax"]:
        if self.pairs:
            return "tags" if "<" in self.pairs.other[1] else "call_syntax"
        return "json" if self.opening.rstrip().endswith(('"', ":")) and "{" in self.opening else "name_then_json"

    @property
    def trigger(self) -> str:
        """The start of a call's opening that ordinary text would not hold, such as <tool_call>."""
        opening = SLOT.split(self.opening.lstrip())[0]
        if delimiter := DELIMITER.match(opening):
            return delimiter[0]
        first_key = re.match(r'[\[{\s]*"\w+"', opening)
        return first_key[0] if first_key else opening.rstrip()

    @property
    def trigger_starts_reply(self) -> bool:
        """Whether a call can only open a reply, because its trigger, such as `[`, is common in text."""
        return len(self.trigger) < 4

    def is_reasoning_after(self, prompt: str) -> bool:
        """Whether the prompt has opened the reasoning, so that the model starts inside it."""
        return self.reasoning is not None and prompt.rstrip().endswith(self.reasoning[0].strip())


# For a model whose template knows no tools. After a comma, a model that means to go on in prose would rather stop.
JSON_CALLS = CallFormat(
    opening='{"name": "', call=f'{NAME}", "arguments": {ARGUMENTS}', separator='}, {"name": "', closing="}"
)


def units(text: str) -> list[str]:
    """Whole delimiters and slots, and single characters: the places where a text may be cut."""
    return re.findall(f"{DELIMITER.pattern}|{'|'.join(map(re.escape, SLOTS))}|.", text, re.DOTALL)


def shared_start(*texts: str) -> str:
    return _shared([units(text) for text in texts], 1)


def shared_end(*texts: str) -> str:
    return _shared([units(text)[::-1] for text in texts], -1)


def _shared(sequences: list[list[str]], direction: int) -> str:
    columns = list(zip(*sequences, strict=False))
    count = next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
    return "".join(sequences[0][:count][::direction])
