"""The process in which transformers loads an edit. It prints what is wrong with it, or an empty string."""

import json
import resource
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

CPU_SECONDS = 120
MEMORY_BYTES = 8 * 2**30


def find_fault(original: str, edited: str, prompts: list[tuple[Any, str]], stops: list[int]) -> str:
    from transformers import AutoTokenizer, GenerationConfig

    before, after = (AutoTokenizer.from_pretrained(folder, trust_remote_code=False) for folder in (original, edited))
    entry = json.loads(Path(edited, "tokenizer_config.json").read_bytes())["chat_template"]
    if after.chat_template != (entry if isinstance(entry, str) else {one["name"]: one["template"] for one in entry}):
        return "transformers reads its two copies differently"
    for forms, prompt in prompts:
        if before.encode(prompt, add_special_tokens=False) not in _prompts(after, forms):
            return "with the edited files, transformers gives other tokens than those that were verified"
    if stops and not set(stops) <= set(GenerationConfig.from_pretrained(edited).eos_token_id):
        return "transformers does not read the added stop from generation_config.json"
    return "" if prompts else "the verification holds no prompt to compare with"


def _prompts(tokenizer: Any, forms: list[Any]) -> Iterator[Any]:
    """Tokenizes each form of a chat. A processor's template may read only the second, whose content is in parts."""
    for chat in forms:
        with nullcontext() if chat is forms[-1] else suppress(Exception):
            yield tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.modules["torch"] = None  # type: ignore[assignment]  # tokenizers need none, and it takes seconds to import
    task = json.load(sys.stdin)
    try:
        fault = find_fault(**task)
    except Exception as error:
        cause = str(error).replace(task["edited"], "").replace(task["original"], "")[:200]
        fault = f"transformers cannot use the edited files ({type(error).__name__}: {cause})"
    print(f"\n{json.dumps(fault)}")
