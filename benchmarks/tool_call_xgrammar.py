"""transformers' `generate` with xgrammar, as a peer for single calls in Python."""

import json

import xgrammar
from transformers import GenerationConfig
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.tool_calls import BOUNDED
from chatplate.tools.grammar.schema_forms import closed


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
        prompts = list(map(self.guide.prompts.prompt, requests))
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
