"""Adds `{% generation %}` tags to any template, for a loss on the assistant's tokens alone.

transformers misplaces a tag inside a macro, and many templates write a whole turn in one expression. So the tags do
not go into the template's own code. Its output is captured with a mark at each turn, and written again around them.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from string import Template

from chatplate.chat.checks import probes
from chatplate.chat.checks.prober import STAND_IN_TOKENS, Prober
from chatplate.chat.convert import Converted
from chatplate.chat.convert.mask_proof import closes_last_reply, mask_fault
from chatplate.chat.convert.reply_bounds import CHATS, BoundsLearner, ReplyBounds
from chatplate.chat.convert.turn_marks import (
    MARK_VARIABLE,
    OTHER,
    REPLY,
    message_loops,
    render_turns,
    with_marks,
    without_generation_tags,
)
from chatplate.chat.rendering import Chat
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError

_OPENING = f"""\
{{#- For training. The original template is in the next block, with a mark added where each turn starts.
    The mark has more tildes than all of the input, so no message can hold it. -#}}
{{%- set {MARK_VARIABLE} = '@turn' ~ '~' * (((messages | string) ~ tools ~ documents).split('~') | length) ~ '@' -%}}
{{% set mask_text %}}
"""
_TAGGING = """
{#- Writes the same text without the marks. A reply, its calls and its stop are in the loss mask. -#}
{%- set mask = namespace(start=0, after='', stop='', is_closed=false) -%}
{%- for turn in ('$other' ~ mask_text).split($mark) if (turn | length) > 1 -%}
    {#- A stop that opens a turn was written with the reply before it. -#}
    {%- set written = 1 + (mask.stop | length) -%}
    {%- set mask.stop = '' -%}
    {%- if turn[0] == '$reply' -%}
        {%- set following = '' if loop.last else loop.nextitem[1:] -%}
        {%- set mask.start = written -%}
        {%- set mask.after = '' -%}
        {%- set mask.is_closed = false -%}
        {%- for header in $headers if turn[1:].startswith(header) and (header | length) >= written -%}
            {%- set mask.start = 1 + (header | length) -%}
        {%- endfor -%}$named
        {%- set rest = turn[mask.start:] -%}
        {%- for ending in $endings if rest.endswith(ending[0] ~ ending[1]) -%}
            {%- set mask.after = ending[1] -%}
            {%- set mask.is_closed = true -%}
        {%- endfor -%}
        {%- for stop in $later_stops if following.startswith(stop) and not mask.is_closed -%}
            {%- set mask.stop = stop -%}
        {%- endfor -%}
        {%- set reply = rest[:(rest | length) - (mask.after | length)] ~ mask.stop -%}
        {{- turn[written:mask.start] -}}$results
        {%- if reply -%}
            {%- generation -%}{{- reply -}}{%- endgeneration -%}
        {%- endif -%}
        {{- mask.after -}}
    {%- else -%}
        {{- turn[written:] -}}
    {%- endif -%}
{%- endfor -%}
"""
_NAMED = """
        {%- if mask.start == 1 and turn[1:].startswith($before) and $after in turn[1 + ($before) | length:] -%}
            {%- set name = turn[1 + ($before) | length:].split($after)[0] -%}
            {%- set mask.start = 1 + (($before) ~ name ~ ($after)) | length -%}
        {%- endif -%}"""
_RESULTS = """
        {%- if $opener in reply and $closer in reply -%}
            {%- set calls = reply.split($opener)[0] ~ $opener -%}
            {%- set answer = reply.split($closer)[-1] -%}
            {%- generation -%}{{- calls -}}{%- endgeneration -%}
            {{- reply[(calls | length):(reply | length) - (answer | length)] -}}
            {%- set reply = answer -%}
        {%- endif -%}"""


def training_form(source: str, tokenizer: TokenTable | None = None) -> Converted:
    """Adds the tags. Raises InvalidInputError unless the test chats keep their prompts and get the right mask."""
    original = Prober(source, tokenizer)
    if error := original.output(probes.EXCHANGE).error:
        raise _refusal(f"It does not render a plain chat: {error.cause.rstrip('.')}.")
    is_converted = f"set {MARK_VARIABLE} =" in source
    converted = source if is_converted else _tagged(without_generation_tags(source), original)
    if fault := mask_fault(original, converted):
        raise _refusal(fault)
    unclosed = (
        "The template writes no stop token after the last reply, so only earlier replies teach the model to stop. "
        "`chatplate check` shows what it lacks."
    )
    return Converted(converted, [] if closes_last_reply(original) else [unclosed])


def _tagged(source: str, original: Prober) -> str:
    # Special tokens are told from literals by their stand-ins, so that the result suits any tokenizer.
    variables = {name: f"<|{name}|>" for name in {*STAND_IN_TOKENS, *original.special_tokens} if name.isidentifier()}

    def adapted(chat: Chat) -> Chat:
        return original.adapt(replace(chat, variables=variables))

    if not (loops := message_loops(source, list(map(adapted, CHATS)))):
        raise _refusal("No loop over the messages writes the assistant's turns.")
    marked = with_marks(source, loops)

    stops = [variables["eos_token"], *(original.tokenizer.stop_tokens if original.tokenizer else [])]
    learner = BoundsLearner(lambda chat: render_turns(marked, [adapted(chat)])[0], stops, variables["bos_token"])
    for chat in CHATS:
        learner.learn(chat)
    learner.learn_name()
    body = re.sub(r"(\r\n|[\r\n])\Z", "", marked)  # Jinja drops it from the end of a template
    keeps_spaces = "+" * body.endswith((" ", "\t"))
    return f"{_OPENING}{body}{{%{keeps_spaces} endset -%}}{_tagging(learner.bounds, variables)}"


def _tagging(bounds: ReplyBounds, variables: Mapping[str, str]) -> str:
    names = {stand_in: name for name, stand_in in variables.items()}

    def expression(text: str) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, names))})", text))
        return " ~ ".join(names.get(piece) or json.dumps(piece, ensure_ascii=False) for piece in pieces) or '""'

    def listed(items: Iterable[str]) -> str:
        return f"[{', '.join(items)}]"

    def by_length(text: str) -> tuple[int, str]:
        """Sorts the longest last, since the last that matches wins."""
        return len(text), text

    results = named = ""
    if bounds.around_name:
        before, after = map(expression, bounds.around_name)
        named = Template(_NAMED).substitute(before=before, after=after)
    if bounds.results:
        results = Template(_RESULTS).substitute(
            opener=expression(bounds.results[0]), closer=expression(bounds.results[1])
        )
    endings = sorted(bounds.endings, key=lambda ending: by_length("".join(ending)))
    return Template(_TAGGING).substitute(
        mark=MARK_VARIABLE,
        reply=REPLY,
        other=OTHER,
        headers=listed(map(expression, sorted(bounds.headers, key=by_length))),
        endings=listed(listed(map(expression, ending)) for ending in endings),
        later_stops=listed(map(expression, sorted(bounds.later_stops, key=by_length))),
        results=results,
        named=named,
    )


def _refusal(cause: str) -> InvalidInputError:
    advice = "Run `chatplate check` on it, or add the generation tags by hand."
    return InvalidInputError(f"The template was not converted for training. {cause} {advice}", code="not_convertible")
