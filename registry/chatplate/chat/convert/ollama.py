"""Writes a template's plain chats as an Ollama Modelfile, whose template is in Go's language."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from chatplate.chat.checks import probes
from chatplate.chat.checks.format_match import stop_tokens
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import ANSWER, FOLLOW_UP, QUESTION, RULE, say
from chatplate.chat.convert import Converted
from chatplate.chat.rendering import Chat
from chatplate.chat.template import Message
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError

DEFAULT_WEIGHTS = "./model.gguf"
_SYSTEM = say("system", RULE)
_TURNS = [*probes.TWO_EXCHANGES.messages, say("user", "Is that the last?")]
_PLAIN_CHATS = [_TURNS[:count] for count in (1, 3, 5)]


@dataclass(frozen=True)
class _Layout:
    """The text around the messages of a prompt."""

    opening: str
    header: str  # between a user's message and a reply
    between: str  # between a reply and a user's message
    prompt_header: str
    system: tuple[str, str]  # around the system message
    system_is_last: bool = False  # it goes before the last message. Otherwise it takes the opening's place

    def prompt(self, turns: Sequence[Message], system: str = "") -> str:
        """The prompt that the Go template would write for these turns."""
        around = system.join(self.system) if system else ""
        text = around if around and not self.system_is_last else self.opening
        for index, turn in enumerate(turns):
            text += self.header if turn["role"] == "assistant" else self.between if index else ""
            text += around * (self.system_is_last and index == len(turns) - 1) + turn["content"]
        return text + self.prompt_header


def modelfile(source: str, tokenizer: TokenTable | None = None, weights: str = DEFAULT_WEIGHTS) -> Converted:
    """Writes a Modelfile. Raises InvalidInputError unless the test conversations give the same prompts."""
    prober = Prober(source, tokenizer)
    today, notes = datetime.now(), list[str]()  # noqa: DTZ005
    layout = _layout(prober, today, notes)
    template = _go_template(layout)
    if (later := _layout(prober, another_day := today + timedelta(days=400), [])) != layout:
        # Ollama's only date is in ISO form.
        if template.replace(f"{today:%F}", f"{another_day:%F}") == _go_template(later):
            template = template.replace(f"{today:%F}", '" }}{{ currentDate }}{{ "')
        else:
            notes.append("The template writes the date in a form that Ollama lacks, so it is fixed at today's.")
    if tokenizer is None and prober.text(prober.under(probes.PROMPT, ("bos_token", "<|bos|>"))).startswith("<|bos|>"):
        notes.append(
            "The template's leading BOS is left out: Ollama adds it if the GGUF file's add_bos_token is true. "
            "Give --tokenizer MODEL, and it is kept where the file does not."
        )
    if prober.renders_tools:
        notes.append("Only plain chats are converted. Ollama will refuse requests with tools.")
    padded = Chat([say("user", f" {QUESTION} ")], add_generation_prompt=True)
    if prober.text(padded) == prober.text(probes.PROMPT):
        notes.append("The template trims blank space from messages, which Ollama's cannot. Send them trimmed.")
    lines = [f"FROM {_quoted(weights) if ' ' in weights else weights}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stop_tokens(prober)]
    return Converted("\n".join(lines) + "\n", notes)


def _layout(prober: Prober, now: datetime, notes: list[str]) -> _Layout:
    def prompt(*messages: Message) -> str:
        return _prompt(prober, Chat(messages, add_generation_prompt=True, now=now))

    if prober.needs_tools:
        raise _refusal("It renders only chats that have tools. Convert the model's default template.")
    opening, found, prompt_header = prompt(_TURNS[0]).rpartition(QUESTION)
    gaps = re.search(
        f"{re.escape(QUESTION)}(.*){re.escape(ANSWER)}(.*){re.escape(FOLLOW_UP)}", prompt(*_TURNS[:3]), re.DOTALL
    )
    if not (found and gaps):
        raise _refusal("It does not write the messages of a plain chat. Run `chatplate check` on it.")
    layout = _Layout(opening, gaps[1], gaps[2], prompt_header, (opening, "\n\n"))
    if any(layout.prompt(turns) != prompt(*turns) for turns in _PLAIN_CHATS):
        raise _refusal("Its turns are not all written alike: they are numbered, or depend on their place.")
    before, found, after = prompt(_SYSTEM, _TURNS[0]).rpartition(QUESTION)[0].partition(RULE)
    if not found:
        notes.append("The template has no place for a system message, so it goes before the first user message.")
        return layout
    first = replace(layout, system=(before, after))
    for one in (first, replace(layout, system=(before.removeprefix(opening), after), system_is_last=True)):
        if all(one.prompt(turns, RULE) == prompt(_SYSTEM, *turns) for turns in _PLAIN_CHATS):
            return one
    raise _refusal("A system message changes how its later turns are written.")


def _prompt(prober: Prober, chat: Chat) -> str:
    """Renders a chat, less a leading BOS that Ollama adds itself, as the GGUF file's tokenizer says."""
    tokenizer, bos = prober.tokenizer, prober.special_tokens.get("bos_token", "")
    if tokenizer:
        return prober.text(chat).removeprefix(bos * tokenizer.adds_bos)
    unknown = {name: f"<|{name}|>" for name in prober.special_tokens}
    text = prober.text(replace(chat, variables=unknown)).removeprefix(unknown["bos_token"])
    if needed := next((name for name, stand_in in unknown.items() if stand_in in text), None):
        raise _refusal(f"It writes the tokenizer's {needed}, which a Modelfile must spell out. Give --tokenizer MODEL.")
    return text


def _go_template(layout: _Layout) -> str:
    """Writes the Go template. Ollama joins all system messages in .System, and continues a last reply."""
    system = f"{_text(layout.system[0])}{{{{ $.System }}}}{_text(layout.system[1])}"
    is_last = "eq (len (slice $.Messages $index)) 1"
    lines = [
        '{{- $previous := "" }}' + _text(layout.opening)
        if layout.system_is_last
        else '{{- $previous := "" }}{{ if .System }}' + system + "{{ else }}" + _text(layout.opening) + "{{ end }}",
        '{{- range $index, $message := .Messages }}{{ if ne .Role "system" }}',
        '{{- if eq $previous "assistant" }}' + _text(layout.between) + "{{ end }}",
        '{{- if eq .Role "assistant" }}' + _text(layout.header),
        '{{- else if and $previous (ne $previous "assistant") }}' + _text("\n\n") + "{{ end }}",
        *[f"{{{{- if and $.System ({is_last}) }}}}{system}{{{{ end }}}}"] * layout.system_is_last,
        "{{- .Content }}{{ $previous = .Role }}",
        "{{- end }}{{ end }}",
        '{{- if ne $previous "assistant" }}' + _text(layout.prompt_header) + "{{ end }}",
    ]
    return "\n".join(lines)


def _text(text: str) -> str:
    """Writes text as a Go string literal, in which nothing can end the Modelfile's quotes or start an action."""
    literal = json.dumps(text, ensure_ascii=False)
    # The Modelfile's parser drops characters that are not printable.
    literal = "".join(one if one.isprintable() else f"\\U{ord(one):08x}" for one in literal)
    return f"{{{{ {literal} }}}}" if text else ""


def _quoted(value: str) -> str:
    """Quotes a value for a Modelfile, which has no escapes."""
    if '"' in value:
        raise _refusal(f"A Modelfile cannot hold {value!r}, because of its quotation mark.")
    return f'"{value}"'


def _refusal(cause: str) -> InvalidInputError:
    return InvalidInputError(f"The template was not converted for Ollama. {cause}", code="not_convertible")
