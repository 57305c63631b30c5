"""Learns from a marked template's output where, in an assistant's turn, the model's own text starts and ends."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from chatplate.chat.catalogue import formats
from chatplate.chat.checks import probes
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, LAST_ANSWER, PORT, QUESTION, RESULT, RULE, THOUGHT
from chatplate.chat.convert.turn_marks import Turn
from chatplate.chat.formats import DELIMITER, REASONING_DELIMITER
from chatplate.chat.rendering import Chat
from chatplate.chat.template import Message

_PIECE = re.compile(rf"{DELIMITER.pattern}|\w+|.", re.DOTALL)  # a header never ends inside one
_TEXT = re.compile("|".join(map(re.escape, (RULE, QUESTION, FOLLOW_UP, RESULT, ANSWER, LAST_ANSWER, THOUGHT))))
_RESULT_TAG = re.compile("response|result|output", re.IGNORECASE)

_ROUND_TRIP = Chat([*probes.ROUND_TRIP.messages, probes.say("assistant", LAST_ANSWER)], tools=probes.tools())
_NAME = "Skipper"
NAMED = Chat([*probes.PROMPT.messages, probes.say("assistant", ANSWER, name=_NAME)])
# Plain replies come first, because what closes one tells where a call ends.
CHATS = [
    probes.EXCHANGE,
    probes.TWO_EXCHANGES,
    probes.SYSTEM_EXCHANGE,
    Chat(probes.TWO_EXCHANGES.messages, tools=probes.tools()),
    Chat(probes.TWO_EXCHANGES.messages, documents=[{"title": "Piers", "text": "There are two."}]),
    *(last for last, _ in probes.THOUGHTS),
    probes.CALL,
    _ROUND_TRIP,
    Chat(_ROUND_TRIP.messages[:4], tools=probes.tools()),
    Chat(probes.TWO_EXCHANGES.messages[1:]),
    Chat(probes.EXCHANGE.messages, add_generation_prompt=True),
    Chat(probes.CALL.messages, tools=probes.tools(), add_generation_prompt=True),
]


@dataclass
class ReplyBounds:
    headers: set[str] = field(default_factory=set)  # what the prompt supplies of a turn
    endings: set[tuple[str, str]] = field(default_factory=set)  # a stop, and what follows it in the same turn
    later_stops: set[str] = field(default_factory=set)  # those with which the next turn starts
    around_name: tuple[str, str] | None = None  # a header's text before and after a message's `name`, if it has one
    results: tuple[str, str] | None = None  # the tags around tools' results, if a turn with calls holds them too


class BoundsLearner:
    def __init__(self, render: Callable[[Chat], list[Turn]], stops: Sequence[str], bos: str) -> None:
        """`stops` are the tokenizer's, which count for more than the catalogue's."""
        self._render, self._stops, self._bos = render, stops, bos
        self._catalogued = {stop for one in formats().values() for stop in one.stop if stop.strip() == stop}
        self._reply_stops: set[str] = set()
        self.bounds = ReplyBounds()

    def learn(self, chat: Chat) -> None:
        turns = self._render(chat)
        for index, message, before, text, after in _replies(chat, turns):
            if index:
                prompt = Chat(chat.messages[:index], chat.tools, chat.documents, add_generation_prompt=True)
                supplied = _after_last_text("".join(turn.text for turn in self._render(prompt)))
                self._learn_header(message, supplied.removeprefix(_after_last_text(before)), text)
            else:
                self._learn_opening(_TEXT.split(text)[0])
            following = _TEXT.split(after.text)[0] if after and not after.is_reply else ""
            is_last = index == len(chat.messages) - 1
            if chat.add_generation_prompt:
                self._learn_prompt_in_turn(text, Chat(chat.messages, chat.tools))
            elif PORT in text:
                self._learn_call_ending(text.rpartition(PORT)[2], following, is_last=is_last)
            elif written := _TEXT.findall(text):
                self._learn_ending(text.rpartition(written[-1])[2], following, is_last=is_last)

    def learn_name(self) -> None:
        """Learns the header of a reply that has a `name`, which some templates write in place of the role."""
        text = "".join(turn.text for turn in self._render(NAMED) if turn.is_reply)
        if found := re.match(rf"(.+){_NAME}(.*?(?:{DELIMITER.pattern}|\n|:))", _TEXT.split(text)[0], re.DOTALL):
            self.bounds.around_name = found[1], found[2]

    def _learn_header(self, message: Message, supplied: str, text: str) -> None:
        lead = _TEXT.split(text)[0]
        is_plain = message["content"] in (ANSWER, LAST_ANSWER) and THOUGHT not in str(message) and lead != text
        if supplied and lead.startswith(supplied):
            header = supplied
        elif is_plain and (supplied or lead.strip()):
            header = lead  # no prompt leads to this turn as it is written, so none of it is known to be the model's
        else:
            starts = accumulate(_PIECE.findall(lead))
            header = max((start for start in starts if start in supplied), key=len, default="")
        # A switch, such as enable_thinking, may change whatever follows the role.
        role = "".join(takewhile(lambda piece: not REASONING_DELIMITER.search(piece), _PIECE.findall(header)))
        self.bounds.headers |= {header, role} - {""}

    def _learn_opening(self, lead: str) -> None:
        """Learns the header of a reply that opens the chat, which may hold BOS or a default system prompt."""
        ends = [lead.rindex(header) + len(header) for header in self.bounds.headers if header in lead]
        self.bounds.headers |= {lead[: max(ends)] if ends else lead.rstrip()} - {""}

    def _learn_ending(self, closing: str, following: str, *, is_last: bool) -> None:
        if not closing.strip():
            self._learn_later_stop(following, is_last=is_last)
            return
        delimiters = {stop for stop in self._catalogued if DELIMITER.fullmatch(stop)}
        if stop := _search(self._stops, closing) or _search(delimiters, closing, repeated=True):
            end = stop.end()
        elif not is_last and not following.strip() and (first := DELIMITER.search(closing)):
            end = first.end()  # the rest opens the user's turn
        else:
            end = known.end() if (known := _search(self._reply_stops, closing)) else len(closing.rstrip())
        self._reply_stops.add(closing[:end].strip())
        self.bounds.endings.add((closing[:end].lstrip(), closing[end:]))

    def _learn_prompt_in_turn(self, text: str, without_prompt: Chat) -> None:
        """Learns a generation prompt that the template writes inside its loop, as a part of the last turn."""
        turn = "".join(one.text for one in self._render(without_prompt) if one.is_reply)
        if turn and text.startswith(turn) and (prompt := text.removeprefix(turn)):
            endings = [ending for ending in self.bounds.endings if turn.endswith("".join(ending))]
            self.bounds.endings |= {(stop, after + prompt) for stop, after in endings or [("", "")]}

    def _learn_call_ending(self, rest: str, following: str, *, is_last: bool) -> None:
        if RESULT in rest:
            before, after = (list(filter(_RESULT_TAG.search, DELIMITER.findall(one))) for one in rest.split(RESULT, 1))
            self.bounds.results = (before[0], after[-1]) if before and after else None
        elif stop := _search([_last_delimiter(stop) for stop in self._reply_stops], rest):
            self.bounds.endings.add((stop[0], rest[stop.end() :]))
        elif not self._reply_stops:
            self._learn_later_stop(following, is_last=is_last)
        elif rest.rstrip().endswith(last := _last_delimiter(rest)) and last != rest:
            self.bounds.endings.add((last, rest.rpartition(last)[2]))

    def _learn_later_stop(self, following: str, *, is_last: bool) -> None:
        """Learns a stop that the next turn writes. After the last turn, only a known stop counts."""
        text = following.lstrip()
        first = _PIECE.match(text)
        stops = [*self._stops] if is_last else [*self._stops, *self._catalogued]
        stops += [first[0]] if first and not is_last and DELIMITER.fullmatch(first[0]) and first[0] != self._bos else []
        if stop := min(filter(text.startswith, stops), key=len, default=""):
            self.bounds.later_stops.add(following.removesuffix(text) + stop)


def _replies(chat: Chat, turns: list[Turn]) -> Iterator[tuple[int, Message, str, str, Turn | None]]:
    """For each of the assistant's messages: its index, itself, the text before its turn, its turn, and the next."""
    messages = [(index, one) for index, one in enumerate(chat.messages) if one["role"] == "assistant"]
    places = [place for place, turn in enumerate(turns) if turn.is_reply and turn.text]
    for (index, message), place in zip(messages, places, strict=True) if len(messages) == len(places) else ():
        before = "".join(turn.text for turn in turns[:place])
        yield index, message, before, turns[place].text, next(iter(turns[place + 1 :]), None)


def _after_last_text(text: str) -> str:
    return _TEXT.split(text)[-1]


def _last_delimiter(text: str) -> str:
    """The text's last delimiter, or the whole text if it has none."""
    return str(next(reversed(DELIMITER.findall(text)), text))


def _search(stops: Iterable[str], text: str, *, repeated: bool = False) -> re.Match[str] | None:
    choices = "|".join(map(re.escape, sorted(filter(None, stops), key=len, reverse=True)))
    return re.search(f"(?:{choices}){'+' * repeated}", text) if choices else None
