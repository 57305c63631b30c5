"""Checks of a template against its tokenizer."""

import re
from collections import Counter
from collections.abc import Iterator

from chatplate.chat.checks import probes
from chatplate.chat.checks.findings import Finding, Severity
from chatplate.chat.checks.format_match import best_match, catalogued_delimiters, stop_tokens, unclosed_format
from chatplate.chat.checks.prober import Prober
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat
from chatplate.chat.tokens import TokenTable
from chatplate.errors import InvalidInputError

MAX_TOKENIZED_CHARS = 20_000
_BARRED = re.compile(r"<[|\uff5c] ?[^<>\s|]{1,60} ?(?:[|\uff5c]?>|\|)|<[^<>\s]{1,60}[|\uff5c]>")
_IN_PROSE = re.compile(r"(?<=\w )\S+(?= \w)|(?<=\w )</?\w+>\S*")
_OFTEN_PLAIN = re.compile(r"think|tool|SYS")


def doubled_bos(prober: Prober, chat: Chat) -> str | None:
    text = prober.text(chat).lstrip()
    delimiter = DELIMITER.match(text)
    for bos in (prober.special_tokens.get("bos_token"), delimiter and delimiter[0]):
        if bos and text.startswith(bos) and text.removeprefix(bos).lstrip().startswith(bos):
            return bos
    bos = prober.special_tokens.get("bos_token")
    is_a_pair = bos == prober.special_tokens.get("eos_token")  # one ends a turn, and one opens the next
    return bos if bos and bos * 2 in text and not is_a_pair else None


def check_bos(prober: Prober) -> Iterator[Finding]:
    line = prober.line_that_mentions(["bos_token"])
    for chat in (probes.PROMPT, probes.SYSTEM, probes.TOOLS, probes.SECOND_PROMPT):
        if bos := doubled_bos(prober, chat):
            message = f"The prompt has {bos} twice in a row."
            yield prober.finding("double_bos", Severity.ERROR, message, "Write it once.", chat, line)
            return
    bos = prober.special_tokens.get("bos_token")
    if not (prober.tokenizer and prober.tokenizer.adds_bos and bos and prober.text(probes.PROMPT)):
        return
    if prober.tokenizer.is_gguf:  # llama.cpp adds BOS to a prompt itself, and drops the template's
        return
    if prober.text(probes.PROMPT).startswith(bos):
        message = f"The tokenizer adds {bos} too, so a caller that tokenizes the rendered text gets it twice."
        remedy = "Tokenize with add_special_tokens=False, as apply_chat_template does."
        yield prober.finding("tokenizer_adds_bos", Severity.INFO, message, remedy, probes.PROMPT, line)
    else:
        message = (
            f"The tokenizer starts other text with {bos}, but apply_chat_template will not: the template has none."
        )
        yield prober.finding("bos_missing", Severity.WARNING, message, "Start it with {{ bos_token }}.", probes.PROMPT)


def check_added_eos(prober: Prober) -> Iterator[Finding]:
    if prober.tokenizer and prober.tokenizer.adds_eos and (eos := prober.special_tokens.get("eos_token")):
        message = (
            f"The tokenizer appends {eos} to any text, so a server that tokenizes the rendered prompt ends it there."
        )
        where = "tokenizer.ggml.add_eos_token" if prober.tokenizer.is_gguf else "add_eos_token"
        remedy = f"Set {where} to false, and let the template close the replies."
        yield Finding(code="tokenizer_adds_eos", severity=Severity.WARNING, message=message, remedy=remedy)


def check_control_tokens(prober: Prober) -> Iterator[Finding]:
    if not (tokenizer := prober.tokenizer) or not (
        tokenizer.control_tokens or (tokenizer.is_gguf and tokenizer.vocabulary)
    ):
        return
    # llama.cpp goes by a token's type alone; transformers adds whatever its config names.
    known = {*tokenizer.control_tokens, *(() if tokenizer.is_gguf else tokenizer.special_tokens.values())}
    # A tokenizer with no delimiters of its own was meant to spell out the likes of [INST].
    turn_delimiter = DELIMITER if known - set(tokenizer.special_tokens.values()) else _BARRED
    turns = prober.between(probes.SECOND_PROMPT, probes.QUESTION) or ""
    for chat in (probes.SECOND_PROMPT, probes.SYSTEM, probes.ROUND_TRIP):
        pattern = _BARRED if chat.tools else turn_delimiter
        # A tag that a system prompt merely mentions is no delimiter.
        text = _IN_PROSE.sub(lambda word: word[0] * bool(_BARRED.search(word[0])), prober.text(chat))
        if ordinary := [one for one in DELIMITER.findall(text) if one in tokenizer.vocabulary and one not in known]:
            yield _ordinary_token(prober, tokenizer, chat, list(dict.fromkeys(ordinary)))
        missing = [
            delimiter
            for delimiter in dict.fromkeys([*_BARRED.findall(text), *pattern.findall(text)])
            if delimiter not in known
            and delimiter not in tokenizer.vocabulary
            and (
                _BARRED.match(delimiter)
                or (not _OFTEN_PLAIN.search(delimiter) and (delimiter in turns or delimiter in catalogued_delimiters()))
            )
        ]
        if missing:
            message = f"The tokenizer has no token {', '.join(missing[:6])}, so the model gets ordinary pieces."
            remedy = "Use the tokenizer's delimiters, unless it was trained so."
            line = prober.line_that_writes(chat, missing[0])
            yield prober.finding("control_token_not_in_vocab", Severity.WARNING, message, remedy, chat, line)
            return


def _ordinary_token(prober: Prober, tokenizer: TokenTable, chat: Chat, delimiters: list[str]) -> Finding:
    named = ", ".join(f"{delimiter} (id {tokenizer.vocabulary[delimiter]})" for delimiter in delimiters[:6])
    if tokenizer.is_gguf:
        message = f"The vocabulary has {named}, but typed as a normal token, so llama.cpp splits it into pieces."
        remedy = "Convert the model again, so that tokenizer.ggml.token_type has it as a control token (3)."
    else:
        message = f"The vocabulary has {named} as a normal token, not an added one, so it may be split into pieces."
        remedy = "Declare it with tokenizer.add_special_tokens, which keeps its id, and save the tokenizer."
    is_in_every_turn = not chat.tools and not all(map(_OFTEN_PLAIN.search, delimiters))
    severity = Severity.ERROR if is_in_every_turn and tokenizer.is_gguf else Severity.WARNING
    line = prober.line_that_writes(chat, delimiters[0])
    return prober.finding("control_token_typed_normal", severity, message, remedy, chat, line)


def check_tokenization(prober: Prober) -> Iterator[Finding]:
    """Finds an added token that the tokenizer splits where the template writes it, as `single_word` makes it do."""
    if not (prober.tokenizer and prober.tokenizer.load_encoder):
        return
    try:
        encoder = prober.tokenizer.load_encoder()
    except InvalidInputError:  # the checks of the settings report it
        return
    text = prober.text(chat := probes.SECOND_PROMPT)[-MAX_TOKENIZED_CHARS:]
    ids: Counter[int | None] = Counter(encoder.encode(text, add_special_tokens=False).ids)
    whole = {token for token in prober.tokenizer.control_tokens if token in text}
    written = Counter(DELIMITER.findall(text))
    for token in (one for one in written if sum(one in other for other in whole) == 1 and one in whole):
        if ids[encoder.token_to_id(token)] < written[token]:
            message = f"{token} is an added token, but in this prompt the tokenizer splits it into ordinary pieces."
            remedy = "Set its single_word and normalized to false, in tokenizer.json and tokenizer_config.json."
            line = prober.line_that_writes(chat, token)
            yield prober.finding("control_token_typed_normal", Severity.WARNING, message, remedy, chat, line)


def check_embeddings(prober: Prober) -> Iterator[Finding]:
    if not (tokenizer := prober.tokenizer) or not (size := tokenizer.embeddings):
        return
    beyond = {text: number for text, number in tokenizer.control_tokens.items() if number >= size}
    if tokenizer.vocabulary:  # transformers appends a special token that the vocabulary lacks
        end = max([len(tokenizer.vocabulary) - 1, *tokenizer.control_tokens.values()]) + 1
        appended = [text for text in tokenizer.special_tokens.values() if text and tokenizer.id_of(text) is None]
        beyond |= {text: number for number, text in enumerate(dict.fromkeys(appended), end) if number >= size}
    for chat in prober.conversations if beyond else ():
        if written := [text for text in beyond if text in prober.text(chat)]:
            named = ", ".join(f"{text} (id {beyond[text]})" for text in written[:6])
            message = f"It writes {named}, but the model has only {size} embeddings (vocab_size in config.json)."
            remedy = (
                "Call model.resize_token_embeddings(len(tokenizer)) before training, or use the model's own tokenizer."
            )
            line = prober.line_that_writes(chat, written[0])
            yield prober.finding("token_beyond_embeddings", Severity.ERROR, message, remedy, chat, line)
            return


def _unconfigured_stops(prober: Prober) -> Iterator[tuple[Chat, str]]:
    """Yields the end-of-turn tokens that the template writes, but at which generation does not stop."""
    tokenizer, between = prober.tokenizer, prober.after_reply
    if not (tokenizer and between) or unclosed_format(prober):
        return
    if not (tokenizer.stop_tokens or (tokenizer.is_gguf and tokenizer.vocabulary)):  # its stops are unknown
        return
    closing = prober.after_last_reply or ""
    match, missing = best_match(prober), [stop for stop in stop_tokens(prober) if stop not in tokenizer.stop_tokens]
    # In a format such as Harmony, the model never writes what closes an earlier reply.
    closes_twice = match and match.is_exact and match.format.final_closing
    for chat, ending in [(probes.EXCHANGE, closing)] + [(probes.SECOND_PROMPT, between)] * (not closes_twice):
        if ending.strip() and not any(stop in ending for stop in tokenizer.stop_tokens if _ends(prober, ending, stop)):
            yield chat, next(iter([*missing, *DELIMITER.findall(ending)]), ending.strip())
            break
    after_call = prober.delimiters_after_call
    if prober.renders_calls and after_call and after_call[-1] in tokenizer.control_tokens and closing.strip():
        yield from [(probes.CALL, after_call[-1])] * set(after_call).isdisjoint(tokenizer.stop_tokens)


def check_stop(prober: Prober) -> Iterator[Finding]:
    for chat, written in _unconfigured_stops(prober):
        tokenizer = prober.tokenizer
        assert tokenizer
        stops = f"stops only at {', '.join(tokenizer.stop_tokens)}" if tokenizer.stop_tokens else "has no stop token"
        message = f"A reply ends with {written.strip()}, but generation {stops}."
        if (number := tokenizer.stop_id_of(written)) is None:
            remedy = f"Close replies with a stop token, or give {written!r} to the server as a stop string."
        elif tokenizer.is_gguf:
            remedy = f"Set tokenizer.ggml.eot_token_id to {number}, as `check --fix --output NEW.gguf` does."
        else:
            remedy = f"Add {number} to eos_token_id in generation_config.json, as `check --fix` does in a folder."
        is_sure = written in tokenizer.control_tokens and tokenizer.knows_all_stops
        line = prober.line_that_writes(chat, written)
        yield prober.finding(
            "eos_mismatch", Severity.ERROR if is_sure else Severity.WARNING, message, remedy, chat, line
        )


def _ends(prober: Prober, ending: str, stop: str) -> bool:
    """Whether the stop token comes before the next turn opens."""
    header = prober.before_reply or ""
    return not (header.strip() and header.strip() in ending.partition(stop)[0])
