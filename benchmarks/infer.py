"""A whole `chatplate infer` beside trying ten formats by hand: time, peak memory and forward-pass tokens.

python -m benchmarks.infer granite|1B|7B|FOLDER [--memory]

1B and 7B are Llama architectures with random weights, made once in the cache (5 and 17 GB, with their bases).
They run with and without the base. `--memory` runs only what needs the most of it. Each side is a new process,
so start-up counts.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import CACHE, SMOL_CHAT
from chatplate.chat.catalogue import formats

GRANITE = "ibm-granite/granite-4.0-350m"
# The sizes of OLMo-2-1B and of Mistral-7B, each with a tokenizer that downloads.
SIZES = {
    "1B": (
        GRANITE,
        {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16},
    ),
    "7B": (SMOL_CHAT, {"intermediate_size": 14336, "num_key_value_heads": 8}),
}
CHANGED = {"1B": "_proj", "7B": "self_attn"}  # the layers that the fine-tune changes. The rest share their files
FORMATS = ["chatml", "llama-3", "llama-2", "mistral", "alpaca", "vicuna", "zephyr", "gemma", "phi-3", "granite"]
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "What is 12 times 3?", "Who are you?"]

COUNTING = """
import atexit, sys, torch
tokens = []
def count(module, inputs):
    if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 4096:
        tokens.append(inputs[0].numel())
torch.nn.modules.module.register_module_forward_pre_hook(count)
atexit.register(lambda: print(f"{sum(tokens):,} tokens in {len(tokens)} passes"))
"""
CHATPLATE = "from chatplate.cli.main import main; main()"
# At its best: a format's questions go as one batch, in the dtype that is faster on this machine.
BY_HAND = """
import json
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, templates, questions = json.loads(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16 if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False).to(device)
chats = [[{"role": "user", "content": question}] for question in questions]
for template in templates:
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(chats, chat_template=template, **options).to(device)
    print(tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=48, do_sample=False)), file=sys.stderr)
"""


def write_random_pair(size: str, folder: Path) -> None:
    """A tensor at a time. The fine-tune differs from its base by rank 8."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(SIZES[size][0])
    tokenizer.chat_template = None
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), architectures=["LlamaForCausalLM"], **ends, **SIZES[size][1])
    with torch.device("meta"):
        shapes = {name: one.shape for name, one in AutoModelForCausalLM.from_config(config).state_dict().items()}
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    for part in ("base", "tuned"):
        config.save_pretrained(folder / part)
        tokenizer.save_pretrained(folder / part)
        (folder / part / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, shape in shapes.items():
        base = torch.empty(shape).uniform_(-0.03, 0.03) if len(shape) == 2 else torch.ones(shape)
        files = [folder / part / index["weight_map"][name] for part in ("base", "tuned")]
        save_file({name: base.bfloat16()}, files[0])
        if CHANGED[size] in name:
            save_file(
                {name: base.addmm_(torch.randn(shape[0], 8), torch.randn(8, shape[1]), alpha=3e-4).bfloat16()}, files[1]
            )
        else:
            files[1].hardlink_to(files[0])


def folder_of(model: str) -> Path:
    from benchmarks.verdicts.checkpoints import strip
    from benchmarks.verdicts.training import once

    if model in SIZES:
        return once(CACHE / f"random-{model}", lambda folder: write_random_pair(model, folder)) / "tuned"
    if model == "granite":
        return once(CACHE / "granite-4.0-350m.stripped", lambda folder: strip(GRANITE, folder))
    return Path(model)


def measure(label: str, script: str, *arguments: object) -> float:
    command, start = [sys.executable, "-c", COUNTING + script, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        lines, (_, status, usage) = process.stdout.read().splitlines(), os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert lines[1:] or not status, f"{label} failed"
    print(
        f"{label}: {seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB at the peak, {lines[-1]}. {' '.join(lines[:-1][:1])}",
        flush=True,
    )
    return seconds


def main(model: str, *flags: str) -> None:
    # In a child, since a process inherits the peak memory of its parent.
    script = "import sys; from benchmarks.infer import folder_of; print(folder_of(sys.argv[1]))"
    folder = Path(subprocess.check_output([sys.executable, "-c", script, model], text=True).splitlines()[-1])
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9
    print(f"{model}: {stored:.2f} GB of weights, so at most {1.3 * stored + 1:.2f} GB")
    runs = {"infer": [], "infer --base": ["--base", folder.with_name("base")]} if model in SIZES else {"infer": []}
    runs = dict([runs.popitem()]) if "--memory" in flags else runs
    ours = {label: measure(label, CHATPLATE, "infer", folder, *options) for label, options in runs.items()}
    if "--memory" not in flags:
        templates = [formats()[name].template().source for name in FORMATS]
        theirs = measure("by hand", BY_HAND, json.dumps([str(folder), templates, QUESTIONS]))
        print(*(f"{label} takes {seconds / theirs:.2f} of that." for label, seconds in ours.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
