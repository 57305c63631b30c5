"""The lines that run a model with its template, for the terminal, the lookup, the pages and the pull request."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from chatplate.packaging import Packaging

TEMPLATE_FILE = "chat_template.jinja"
QUESTION = "What is the capital of France?"
_VLLM_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM's default, and the larger values that it accepts


@dataclass(frozen=True)
class Snippets:
    """Code that runs a model with its template. Most expect chat_template.jinja in the working directory."""

    model: str
    revision: str | None
    stop_tokens: Sequence[str]
    stop_token_ids: Sequence[int | None] | None = None
    packaging: Packaging = field(default_factory=Packaging)

    def transformers(self) -> str:
        return self._script(["from pathlib import Path"], [_read_template(f'"{TEMPLATE_FILE}"')])

    def pull_request(self, number: int | None) -> str:
        """Python that runs the verified commit's weights with a pull request's template. Its branch may be older."""
        download = (
            f'template = hf_hub_download({_literal(self.model)}, "{TEMPLATE_FILE}", revision="refs/pr/{number or "N"}")'
        )
        return self._script(
            ["from pathlib import Path", "from huggingface_hub import hf_hub_download"],
            [download + "  # N is this pull request's number" * (not number), _read_template("template")],
        )

    def attach(self, registry_url: str | None = None) -> str:
        """Python that takes the template from a registry, and needs no file."""
        client = f", client=chatplate.Client({_literal(registry_url)})" if registry_url else ""
        named = f"{_literal(self.model)}, {_literal(self.revision)}"
        return self._script(["import chatplate"], [f"chatplate.attach(tokenizer, {named}{client})"])

    def vllm(self) -> str:
        packaging, pinned = self.packaging, ["--revision", self.revision] * bool(self.revision)
        ids, texts = self._stops()
        request: dict[str, object] = {"stop_token_ids": ids, "stop": texts}
        if packaging.adapter_base:
            served = shlex.join([packaging.adapter_base, "--enable-lora"])
            rank = next(
                (one for one in _VLLM_LORA_RANKS if one >= (packaging.adapter_rank or 0)), packaging.adapter_rank
            )
            served += f" --max-lora-rank {rank} --lora-modules adapter={self._local_path()}"
            if packaging.has_tokenizer:
                served += " " + _join(
                    "--tokenizer", self.model, *["--tokenizer-revision", self.revision] * bool(pinned)
                )
            request = {"model": "adapter", **request}
        else:
            served = self._local_path(packaging.gguf_file) if packaging.gguf_file else _join(self.model, *pinned)
        return f"vllm serve {served} --chat-template {TEMPLATE_FILE}\n{_in_each_request(request)}"

    def llama_cpp(self) -> str:
        """A llama-server command. It needs --special to find a stop that is a control token."""
        file = self.packaging.gguf_file
        model = self._local_path(file) if file else "model.gguf"
        merged = "merged into its base and " * bool(self.packaging.adapter_base)
        lines = [
            f"llama-server --model {model} --jinja --chat-template-file {TEMPLATE_FILE} --special",
            *[f"# model.gguf is this model, {merged}converted by llama.cpp's convert_hf_to_gguf.py"] * (not file),
            _in_each_request({"stop": list(self.stop_tokens)}),
        ]
        return "\n".join(lines)

    def _stops(self) -> tuple[list[int], list[str]]:
        """Returns the ids of the stops that are one token, and the text of the others."""
        stops = list(zip(self.stop_tokens, self.stop_token_ids or [None] * len(self.stop_tokens), strict=True))
        return [token for _, token in stops if token is not None], [text for text, token in stops if token is None]

    def _local_path(self, file: str | None = None) -> str:
        """A shell word for the model's path, which downloads it first if it is on the Hub."""
        if self.revision:
            return f'"$(hf download {_join(self.model, file, "--revision", self.revision)} --quiet)"'
        is_in_folder = file and PurePosixPath(self.model).name != file
        return shlex.quote(f"{self.model}/{file}" if is_in_folder else self.model)

    def _script(self, imports: list[str], set_template: list[str]) -> str:
        packaging, (ids, texts) = self.packaging, self._stops()
        model_class = "AutoModelForImageTextToText" if packaging.multimodal else "AutoModelForCausalLM"
        own = _literal(self.model) + f", revision={_literal(self.revision)}" * bool(self.revision)
        if packaging.gguf_file:
            own = own if self.revision else _literal(self.model.removesuffix(packaging.gguf_file) or ".")
            own += f", gguf_file={_literal(packaging.gguf_file)}"
        base = _literal(packaging.adapter_base) if packaging.adapter_base else None
        stopping = [f"eos_token_id={ids}"] * bool(ids)
        stopping += [f"stop_strings={_literal(texts)}, tokenizer=tokenizer"] * bool(texts)
        content = [{"type": "text", "text": QUESTION}] if packaging.multimodal else QUESTION
        lines = [
            *imports,
            *["from peft import PeftModel"] * bool(base),
            f"from transformers import {model_class}, AutoTokenizer",
            "",
            f"tokenizer = AutoTokenizer.from_pretrained({own if packaging.has_tokenizer or not base else base})",
            *set_template,
            # Loaded in one step, an adapter's revision would be asked of its base too.
            f"model = {model_class}.from_pretrained({base or own})",
            *[f"model = PeftModel.from_pretrained(model, {own})"] * bool(base),
            f"messages = {_literal([{'role': 'user', 'content': content}])}",
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
            f"output = model.generate({', '.join(['**inputs', *stopping, 'max_new_tokens=256'])})",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
        return "\n".join(lines)


def _read_template(path: str) -> str:
    return f'tokenizer.chat_template = Path({path}).read_text(encoding="utf-8")'


def _literal(value: object) -> str:
    """A Python literal. For strings, and lists and objects of them, JSON is Python too."""
    return json.dumps(value, ensure_ascii=False)


def _join(*words: str | None) -> str:
    return shlex.join(filter(None, words))


def _in_each_request(fields: dict[str, object]) -> str:
    return f"# and in each request: {json.dumps(fields)[1:-1]}"
