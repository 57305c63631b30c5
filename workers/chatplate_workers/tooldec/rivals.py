"""Tells a trained call syntax from one copied from the prompt, by comparing variants that differ in one word."""

import re
from collections.abc import Iterator

import torch

from chatplate.chat.formats import DELIMITER
from chatplate.tools.call_format import CallFormat
from chatplate.tools.requests import ToolRequest
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.probes import TOOLS

MAX_MARGIN = 2  # in log-odds


def _syntax(call_format: CallFormat) -> str:
    return call_format.opening + call_format.call + call_format.closing


def is_shown(call_format: CallFormat, prompt: str) -> bool:
    """Whether the prompt holds a call's delimiters and keys, so that a model could copy them."""
    words = [*DELIMITER.findall(_syntax(call_format)), *re.findall(r'"\w+"', _syntax(call_format))]
    return all(word in prompt for word in words or [call_format.trigger])


def _swaps(call_format: CallFormat) -> Iterator[tuple[str, str]]:
    """The first delimiter's name, and the key of the arguments, each with the commonest other one."""
    syntax = _syntax(call_format)
    for name in re.findall(r"\w+", "".join(DELIMITER.findall(syntax)[:1]))[:1]:
        yield name, "function_call" if name == "tool_call" else "tool_call"
    for key in re.findall(r'"\w+"(?=:\s*\{\{arguments)', syntax):
        yield key, '"parameters"' if key == '"arguments"' else '"arguments"'


def rival_margin(decoder: ToolDecoder, prompt: str, call: str) -> float:
    """How much surer the model is of the template's word than of the best rival's, each shown in the prompt.

    A model copies either, but is surer of the one that it was trained on.
    """
    margins = []
    for ours, theirs in _swaps(decoder.guide.call_format):
        lines = prompt.split("\n")
        shown = [line if any(tool.name in line for tool in TOOLS) else line.replace(ours, theirs) for line in lines]
        texts = [(prompt, call), ("\n".join(shown), call.replace(ours, theirs))]
        pair = [decoder.encode(ToolRequest([], TOOLS), *one) for one in texts]
        at = next((at for at, (a, b) in enumerate(zip(*(one.expected for one in pair), strict=False)) if a != b), None)
        if at is not None:
            sureness = [torch.logit(decoder.probability([*one.ids, *one.expected[: at + 1]]), 1e-7) for one in pair]
            margins.append(float(sureness[0] - sureness[1]))
    return max(-MAX_MARGIN, min([*margins, MAX_MARGIN])) if margins else 0
