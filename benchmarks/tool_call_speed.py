"""ToolDec beside transformers' `generate` with xgrammar, and beside llama.cpp: one model, float32, the same prompts.

pip install xgrammar; python -m benchmarks.tool_call_speed [single|batch]... [--llama-server PROGRAM]
"""

import argparse
import json
import time

import torch
import xgrammar
from transformers import GenerationConfig
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks import bfcl
from benchmarks.llama_cpp import LlamaServer
from benchmarks.tool_calls import BOUNDED, distinct_tools, load_decoder, requests_for, warmed
from chatplate_workers.tooldec.guide import Request
from chatplate_workers.tooldec.schema_forms import closed

SAMPLE = 16  # a peer answers this many of the 64 questions, and its time is scaled up


def call_schema(tools):
    def one(tool):
        properties = {"name": {"const": tool.name}, "arguments": closed(tool.parameters)}
        return closed({"properties": properties, "required": list(properties)})

    return {"anyOf": list(map(one, tools))}


class Baseline:
    def __init__(self, model, guide):
        self.model, self.guide, self.tokenizer = model, guide, model.vocabulary.tokenizer
        info = xgrammar.TokenizerInfo.from_huggingface(self.tokenizer, vocab_size=model.size)
        self.compiler = xgrammar.GrammarCompiler(info)  # it keeps what it has compiled

    def compile(self, request):
        schema = json.dumps(call_schema(request.tools))
        return self.compiler.compile_json_schema(schema, any_whitespace=False, separators=(", ", ": "))

    def complete(self, requests):
        """They share their tools."""
        grammar = self.compile(requests[0])
        prompts = list(map(self.guide.prompt, requests))
        inputs = self.tokenizer(
            prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt"
        )
        eos = self.tokenizer.eos_token_id
        config = GenerationConfig(
            do_sample=False, max_new_tokens=BOUNDED.max_new_tokens, eos_token_id=eos, pad_token_id=eos
        )
        output = self.model.network.generate(
            **inputs.to(self.model.device), generation_config=config, logits_processor=[LogitsProcessor(grammar)]
        )
        texts = self.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [
            self.guide.read(request, "", text, finished=True) for request, text in zip(requests, texts, strict=True)
        ]


def timed(complete, requests, size):
    started = time.perf_counter()
    completions = [one for at in range(0, len(requests), size) for one in complete(requests[at : at + size])]
    return time.perf_counter() - started, completions


def show(label, name, ours, theirs):
    same = sum(mine.tool_calls == other.tool_calls for mine, other in zip(ours[1], theirs[1], strict=False))
    ratio = theirs[0] / ours[0]
    print(
        f"{label}: ToolDec {ours[0]:.1f} s, {name} {theirs[0]:.1f} s, {ratio:.1f} times;",
        f"{same} of {len(theirs[1])} the same",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["single", "batch"])
    parser.add_argument("--llama-server", metavar="PROGRAM", help="the path of llama.cpp's llama-server")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1, 4, 16], help="to try for the baseline")
    arguments = parser.parse_args()
    model, decoder = load_decoder()
    baseline = Baseline(model, decoder.guide)
    server = arguments.llama_server and LlamaServer(arguments.llama_server, model, decoder.guide, call_schema)
    print(f"{model.device}, {torch.get_num_threads()} threads, {model.network.dtype}")

    def ours(requests):
        return decoder.complete(requests, BOUNDED)

    singles = requests_for(bfcl.load("simple_python")[1:17])
    for complete in (ours, baseline.complete, *([server.complete] if server else [])):
        warmed(complete)
    if "single" in arguments.parts:
        list(map(baseline.compile, singles))  # not timed, though ours is
        label, mine = f"{len(singles)} calls, one at a time, each with its own tool", timed(ours, singles, 1)
        show(label, "xgrammar", mine, timed(baseline.complete, singles, 1))
        if server:
            show(label, "llama.cpp", mine, timed(server.complete, singles, 1))
    if "batch" in arguments.parts:
        cases, tools = distinct_tools()
        openings = ["", "Please help. ", "Quick one: ", "Hello! ", "I need this: ", "For my notes: ", "One more. "]
        requests = [Request.asking(opening + case.question, tools[:10]) for opening in openings for case in cases[:10]][
            :64
        ]
        label, mine = "64 questions over 10 tools", timed(ours, requests, 64)
        baseline.compile(requests[0])
        scale = len(requests) / SAMPLE
        for size in arguments.batch_sizes:
            seconds, completions = timed(baseline.complete, requests[:SAMPLE], size)
            show(label, f"xgrammar in batches of {size}", mine, (seconds * scale, completions))
        if server:  # it caches the prefix, so only its first question pays for that
            first, rest = timed(server.complete, requests[:1], 1), timed(server.complete, requests[1:SAMPLE], 1)
            show(
                label, "llama.cpp", mine, (first[0] + rest[0] * (len(requests) - 1) / (SAMPLE - 1), first[1] + rest[1])
            )


if __name__ == "__main__":
    main()
