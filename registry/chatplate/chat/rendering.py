"""Conversations to prompts, byte for byte as transformers' `apply_chat_template` renders them."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, islice
from typing import Any

from pydantic_core import to_jsonable_python

from chatplate.chat import sandbox
from chatplate.chat.sandbox import Output
from chatplate.chat.template import Message
from chatplate.errors import InvalidInputError, TemplateError

BATCH_CHATS = 128
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# transformers' own tag. Templates that trim or measure a message must see the same text here.
_CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG "

_Prepared = tuple[dict[str, Any], str | None] | TemplateError


@dataclass(frozen=True, eq=False)
class Chat:
    """A conversation, and how it is to be rendered."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False  # true stands for "content"
    variables: Mapping[str, Any] = field(default_factory=dict)  # special tokens, and whatever else the template reads
    now: datetime | None = None
    normalize: bool = True  # false hands the messages over untouched, as OpenAI-style servers do


def choose_template(templates: Mapping[str, str], name: str | None, *, has_tools: bool) -> str:
    chosen = name or ("tool_use" if has_tools and "tool_use" in templates else "default")
    if chosen not in templates:
        raise InvalidInputError(f"No template is named {chosen!r}. Name one of: {', '.join(sorted(templates))}.")
    return templates[chosen]


def render(source: str, messages: Sequence[Message], **options: Any) -> str:
    """Renders messages to a prompt. The options are those of `Chat`."""
    return render_chat(source, Chat(messages, **options)).text


def render_chat(source: str, chat: Chat) -> Output:
    """Renders one chat, and raises its error if it has one."""
    if isinstance(prepared := _prepare(source, chat), TemplateError):
        raise prepared
    output = _cut_at_tag(sandbox.run_one(source, prepared[0]), prepared[1])
    if output.error:
        raise output.error
    return output


def render_all(source: str, chats: Iterable[Chat], mode: sandbox.Mode = "jinja2", **watch: Any) -> Iterator[Output]:
    """Renders many chats, in batches. A chat that fails gives an output with its error, and the rest go on."""
    remaining, started = iter(chats), deque[Iterator[Output]]()
    with ThreadPoolExecutor(sandbox.MAX_CHILDREN) as threads:
        while batch := [_prepare(source, chat) for chat in islice(remaining, BATCH_CHATS)]:
            jobs = [one[0] | watch for one in batch if isinstance(one, tuple)]
            # In a long stream, the children render the next batches while the caller reads this one.
            is_long = bool(started) or len(batch) == BATCH_CHATS
            started.append(_finish(batch, sandbox.run(source, jobs, mode, threads if is_long else None)))
            if len(started) > sandbox.MAX_CHILDREN:
                yield from started.popleft()
        yield from chain.from_iterable(started)


def _finish(batch: Iterable[_Prepared], outputs: Iterator[Output]) -> Iterator[Output]:
    for one in batch:
        yield _cut_at_tag(next(outputs), one[1]) if isinstance(one, tuple) else Output(error=one)


def _prepare(source: str, chat: Chat) -> _Prepared:
    """Returns the sandbox's job and the text that is to be continued, or else why the chat cannot be rendered."""
    try:
        if not chat.messages:
            raise _unusable("The conversation is empty. Give at least one message.")
        messages = [_normalize(message) for message in chat.messages] if chat.normalize else list(chat.messages)
        continued = None
        if chat.continue_final_message:
            messages[-1], continued = _tag_final_message(source, messages[-1], chat)
    except TemplateError as error:
        return error
    variables = {
        **chat.variables,
        "messages": messages,
        "tools": chat.tools,
        "documents": chat.documents,
        "add_generation_prompt": chat.add_generation_prompt,
    }
    return {"variables": variables, "now": chat.now}, continued


def _normalize(message: Any) -> Message:
    if type(message) is not dict:  # such as a pydantic model from an API's client
        message = dict(message) if isinstance(message, Mapping) else to_jsonable_python(message, serialize_unknown=True)
        if not isinstance(message, dict):
            raise _unusable("Each message must be an object with a role and content.")
    if None not in message.values() and message.keys().isdisjoint(REASONING_FIELDS):
        return message
    plain: Message = {key: value for key, value in message.items() if value is not None}
    for name in REASONING_FIELDS:
        if name in plain:
            return {"thinking": plain[name], **plain, "reasoning_content": plain[name]}
    return plain


def _tag_final_message(source: str, message: Message, chat: Chat) -> tuple[Message, str]:
    if chat.add_generation_prompt:
        raise _unusable("A prompt cannot both continue the final message and add a generation prompt. Drop one.")
    name = chat.continue_final_message if isinstance(chat.continue_final_message, str) else "content"
    if (value := message.get(name)) is None:
        raise _unusable(f"The final message has no {name!r} to continue. Add it, or name another field.")
    copies = [other for other in REASONING_FIELDS if message.get(other) == value] if name in REASONING_FIELDS else []
    if not any(one in source for one in copies or [name]):
        raise _unusable(f"The template never reads {name!r}, so it cannot be continued. Name another field.")
    if isinstance(value, str):
        return message | dict.fromkeys(copies or [name], value + _CONTINUE_TAG), value
    parts = list(value) if isinstance(value, list | tuple) else []
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, Mapping) and isinstance(text := part.get("text"), str):
            parts[index] = {**part, "text": text + _CONTINUE_TAG}
            return message | {name: parts}, text
    raise _unusable(f"The final message's {name!r} holds no text to continue. Add a text part.")


def _cut_at_tag(output: Output, continued: str | None) -> Output:
    """Ends the prompt after the text that is to be continued, if there is one."""
    if continued is None or output.error:
        return output
    before, tag, after = output.text.rpartition(_CONTINUE_TAG.strip())
    if not tag or continued.strip() not in output.text:
        return Output(error=_unusable("The template drops or changes the final message, so it cannot be continued."))
    # A template that trimmed the tag's own space trims the message's as well.
    return Output(before if after.startswith(" ") else before.rstrip())


def _unusable(message: str) -> TemplateError:
    error = TemplateError(message, code="invalid_chat")
    error.cause = message
    return error
