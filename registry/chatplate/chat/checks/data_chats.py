"""What spoils training in one chat, and where its replies lie in its prompt."""

import re
from collections.abc import Iterator, Sequence

from chatplate.chat.cached_encoder import Span
from chatplate.chat.checks.data_losses import RowFault, expected_texts, losses, role_of, texts_of
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import REASONING_FIELDS, Chat, render_all
from chatplate.chat.sandbox import Output
from chatplate.chat.template import GENERATION_TAG, Message
from chatplate.chat.tokens import TokenTable
from chatplate.prefixes import common_prefix_length

LEAD_CHARS = 6
SHORT_CHARS = 20
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# Training sets hold these in their text on purpose.
_MEANT_IN_TEXT = re.compile("think|thought|reason|tool|function|image|img|video|vision|audio", re.IGNORECASE)
_TEXTS = ("Quaint question?", "Ample answer.", "Further question?", "Last answer.")
_PLAIN_KEYS = {"role", "content", "name", "weight"}


def marks_loss(source: str) -> bool:
    return bool(GENERATION_TAG.search(source))


class ChatChecker:
    """Checks a training set's chats under one template, whose delimiters it learns from a short chat."""

    def __init__(self, source: str, table: TokenTable | None) -> None:
        self._source, variables = source, table.special_tokens if table else {}
        self._marks_loss = marks_loss(source)
        turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(_TEXTS)]
        chats = [Chat(turns[:1], add_generation_prompt=is_open, variables=variables) for is_open in (False, True)]
        closed, opened, whole = (one.text for one in render_all(source, [*chats, Chat(turns, variables=variables)]))
        added = opened.removeprefix(closed) if opened.startswith(closed) else ""
        self._header = added[: common_prefix_length(added, whole[len(closed) :])].rstrip(" ")
        # What stands right before each role's text. Without it, a short text would be found inside a delimiter.
        self._leads = {one["role"]: whole.partition(one["content"])[0][-LEAD_CHARS:] for one in turns[1:3]}
        after = (whole.partition(text)[2].partition(_TEXTS[2])[0] for text in _TEXTS[1::2])
        endings = {found[0] for text in after if (found := DELIMITER.search(text))}
        self._ending = _any_of([*endings, *(table.stop_tokens if table else ())])
        self._control = _any_of([one for one in _control_tokens(table, whole) if not _MEANT_IN_TEXT.search(one)])

    def check(self, chat: Chat, output: Output) -> tuple[set[RowFault], list[Span]]:
        """Returns the chat's faults, and the spans of its prompt that are in the loss."""
        faults = {fault for message in chat.messages for fault in self._message_faults(message, output.text)}
        if (chat.tools or chat.documents) and (found := self._control.search(repr([chat.tools, chat.documents]))):
            faults.add(_control_fault("A tool or a document", found[0]))
        roles = [message["role"] for message in chat.messages]
        if "assistant" not in roles:
            faults.add(("data_no_reply", "No message has the role 'assistant', so there is nothing to learn."))
        elif roles[-1] != "assistant":
            faults.add(("data_ends_without_reply", "The last message gets no reply, so nothing is learnt from it."))
        if output.error:
            return faults, []
        places, is_complete = self._locate(chat.messages, output.text)
        if chat.tools or not is_complete:
            faults |= losses(chat, output.text)
        spans = list(output.spans if self._marks_loss else self._replies(chat.messages, places, output.text))
        if "assistant" in roles and (all(start == end for start, end in spans) if self._marks_loss else not spans):
            cause = "the template writes no generation block" if self._marks_loss else "each reply has the weight 0"
            faults.add(("data_no_loss", f"No token is in the loss: {cause}."))
        return faults, spans

    def _message_faults(self, message: Message, prompt: str) -> Iterator[RowFault]:
        role, content = message["role"], message.get("content")
        # Many templates write any role into the prompt, so `User` or `gpt` would be trained with no error.
        if role not in USUAL_ROLES and not any(f"{quote}{role}{quote}" in self._source for quote in "'\""):
            cause = f"The role {role_of(message)!r} is none of the usual ones, and the template does not name it."
            yield "data_role_unusual", cause
        text = content if isinstance(content, str) else "".join(texts_of(content))
        if not isinstance(content, str | None) and (fault := _content_fault(message, prompt)):
            yield fault
        elif role == "assistant":
            if not text.rpartition("</think>")[2].strip() and not message.get("tool_calls"):
                yield "data_empty_reply", "A reply has no text and no call, so the model learns to say nothing."
        elif content is None:
            yield "data_text_lost", f"A message with the role {role_of(message)!r} has no `content`."
        if len(message) > 2:
            text += repr([message.get(key) for key in (*REASONING_FIELDS, "tool_calls")])
        if found := self._control.search(text):
            yield _control_fault("A message", found[0])

    def _locate(self, messages: Sequence[Message], prompt: str) -> tuple[list[Span], bool]:
        """Where each message's text is, and whether all are plain text that is written whole and in order."""
        places, position, is_complete = [], 0, True
        for message in messages:
            start, content = None, message.get("content")
            if self._header and message["role"] == "assistant" and (found := prompt.find(self._header, position)) >= 0:
                start = position = found + len(self._header)
            is_plain = isinstance(content, str) and message.keys() <= _PLAIN_KEYS
            if is_plain and (found := self._find(message, text := str(content).strip(), prompt, position)) >= 0:
                start, position = found if start is None else start, found + len(text)
            else:
                is_complete = False
                for _, text in expected_texts(message):
                    if (text := text.strip()) and (found := prompt.find(text, position)) >= 0:
                        start, position = found if start is None else start, found + len(text)
            places.append((position if start is None else start, position))
        return places, is_complete

    def _find(self, message: Message, text: str, prompt: str, position: int) -> int:
        lead = self._leads.get(str(message["role"]), "") if len(text) < SHORT_CHARS else ""
        found = prompt.find(lead + text, max(position - len(lead), 0))
        return found + len(lead) if found >= 0 else prompt.find(text, position)

    def _replies(self, messages: Sequence[Message], places: list[Span], prompt: str) -> Iterator[Span]:
        """The span of each reply, up to its end-of-turn token, for a template with no `generation` blocks."""
        limits = [start for start, _ in places[1:]] + [len(prompt)]
        for message, (start, end), limit in zip(messages, places, limits, strict=True):
            if message["role"] == "assistant" and message.get("weight") != 0:
                ending = self._ending.search(prompt, end, limit)
                yield start, ending.end() if ending else len(prompt.rstrip()) if limit == len(prompt) else end


def _control_fault(holder: str, token: str) -> RowFault:
    return "data_control_token", f"{holder} holds {token}, which is read as a control token, not as text."


def _content_fault(message: Message, prompt: str) -> RowFault | None:
    content, whose = message["content"], f"a message with the role {role_of(message)!r}"
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if content and repr(content[0]) in prompt:
            return "data_not_text", f"The content of {whose} is a list of parts, which the template writes as Python."
        if kind := next((part["type"] for part in content if not isinstance(part.get("text"), str)), None):
            return "data_content_unchecked", f"The content of {whose} has a part that is not text: {str(kind)[:40]}."
        return None
    kind = {dict: "an object", list: "a list", bool: "true or false", int: "a number", float: "a number"}
    code = "data_content_unchecked" if message["role"] == "tool" else "data_not_text"
    return code, f"The content of {whose} is {kind.get(type(content), 'binary data')}, not text."


def _control_tokens(table: TokenTable | None, prompt: str) -> set[str]:
    """The special tokens that a message must not hold. Other added tokens, such as HTML's tags, are ordinary text."""
    written = set(DELIMITER.findall(prompt))
    if table is None:
        return written
    special = set(table.control_tokens)
    if table.load_encoder:
        special = {one.content for one in table.load_encoder().get_added_tokens_decoder().values() if one.special}
    return special | {*table.special_tokens.values()} | (written & table.control_tokens.keys())


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    ordered = sorted(filter(str.strip, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
