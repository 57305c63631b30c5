"""Judges a conversion with transformers and Ollama, on other conversations than those that `convert` tests it with."""

import re

from transformers.utils.chat_template_utils import render_jinja_template

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "u:Gives the tide.",
            "parameters": {"type": "object", "properties": {"bay": {"type": "string", "description": "u:Which."}}},
        },
    }
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"bay": "a:Fundy"}}}


def chat(*texts):
    """A text starts with its role's letter, so that it can be told wherever it is written."""
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


PLAIN = [
    chat("u:One", "a:Two"),
    chat("s:Be terse.", "u:Três?", "a:四\n\nfive", "u:Six", "a:Seven", "u:Eight", "a:Nine"),
]
WITH_CALLS = [
    *chat("u:High tide?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "u:At noon", "tool_call_id": "abcdefghi", "name": "tide"},
    *chat("a:Noon", "u:Thanks", "a:Welcome"),
]


def rendered(source, messages, **options):
    """The text and its masked spans, or None. Content is given in parts to a template that reads only those."""
    in_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    for attempt in (messages, in_parts):
        try:
            texts, spans = render_jinja_template(
                [attempt],
                chat_template=source,
                return_assistant_tokens_mask="generation" in source,
                **TOKENS,
                **options,
            )
        except Exception:
            continue
        if messages[-1]["content"] in texts[0]:
            return texts[0], spans[0] if spans else []
    return None


def assert_right_mask(source, converted):
    tools = None if rendered(source, PLAIN[0]) else TOOLS
    for messages, offered in [*((one, tools) for one in PLAIN), (WITH_CALLS, TOOLS)]:
        old, new = (rendered(one, messages, tools=offered) for one in (source, converted))
        assert (old and old[0]) == (new and new[0]), "the prompt changed"
        if new:
            text, spans = new
            masked = {place for start, end in spans for place in range(start, end)}
            for said in re.finditer(r"\b([sua]):\w", text):
                assert (said.start() in masked) == (said[1] == "a"), text[said.start() :][:20]
    text, [(start, end)] = rendered(converted, PLAIN[0], tools=tools)
    prompt, _ = rendered(source, PLAIN[0][:1], tools=tools, add_generation_prompt=True)
    assert not text.startswith(prompt) or start >= len(prompt), "the mask holds some of the prompt"
    assert not text[text.index("a:Two") + 5 :].strip() or text[text.index("a:Two") + 5 : end].strip(), "no stop"
    # Messages that quote the format's own delimiters move nothing.
    quotation = (
        re.sub(r"</?think>|<\|?channel\|?>|\b[ua]:|\[BEGIN FINAL RESPONSE\]", "", text[text.index("u:One") :]) + "."
    )
    quoting = chat(f"u:{quotation}", f"a:{quotation}")
    if rendered(source, quoting, tools=tools) is None:  # the template escapes them
        return
    other, [(other_start, other_end)] = rendered(converted, quoting, tools=tools)
    assert other[other_start:other_end] == text[start:end].replace("a:Two", f"a:{quotation}"), "a quotation moved it"


def assert_same_prompts(source, modelfile, ollama):
    """With the tokenizer of `write_gguf`, whose BOS Ollama adds as a token."""
    ollama.create(modelfile)
    for messages in (chat('u:Say "{{ .x }}"'), PLAIN[1][1:-1], PLAIN[1][:2], PLAIN[1][:-1]):
        ours = rendered(source, messages, add_generation_prompt=True)
        if ours and all(one["content"] in ours[0] for one in messages):
            assert (theirs := ollama.prompt(messages)) == ours[0].removeprefix("<s>"), (theirs, ours[0])
