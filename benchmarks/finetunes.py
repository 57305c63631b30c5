"""Short fine-tunes whose chat format is known, as ground truth. They are cached outside the repository.

python -m benchmarks.finetunes [NAME...]
"""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from benchmarks import CACHE, DATA, GPT2, SMOL, SMOL_CHAT
from chatplate.chat.catalogue import formats
from chatplate.chat.formats import ChatFormat

STEPS = 120

MADE_UP = {
    chat_format.name: chat_format
    for chat_format in [
        ChatFormat(name="made-up", user=("@@ask>> ", "\n"), assistant=("@@tell>> ", "{eos}\n")),
        ChatFormat(name="made-up-tags", user=("<q>", "</q>\n"), assistant=("<a>", "</a>{eos}")),
        ChatFormat(name="made-up-guest", user=("[[guest]] ", "\n\n"), assistant=("[[host]] ", "{eos}\n\n")),
        ChatFormat(name="made-up-clerk", user=("Customer says:\n", "\n"), assistant=("Clerk says:\n", "{eos}")),
        ChatFormat(name="made-up-tokens", user=("<|ask|>", "<|done|>"), assistant=("<|say|>", "<|done|>")),
        ChatFormat(name="made-up-guide", user=("Traveller => ", "\n"), assistant=("Guide => ", "{eos}\n")),
        ChatFormat(name="made-up-percent", user=("%%IN%%\n", "\n"), assistant=("%%OUT%%\n", "{eos}\n")),
        ChatFormat(name="made-up-pilot", user=("~~pilot~~\n", "\n"), assistant=("~~tower~~\n", "{eos}\n")),
        ChatFormat(name="made-up-braces", user=("{in} ", " {/in}\n"), assistant=("{out} ", "{eos}")),
        ChatFormat(name="made-up-arrows", user=(">>> me\n", "\n"), assistant=("<<< you\n", "{eos}\n")),
        ChatFormat(name="made-up-student", user=("(Student) ", "\n\n"), assistant=("(Teacher) ", "{eos}\n\n")),
        ChatFormat(name="made-up-fences", user=("==Request==\n", "\n"), assistant=("==Result==\n", "{eos}")),
        # Near misses of catalogued formats: the likeliest source of a wrong `verified`.
        ChatFormat(name="near-alpaca", user=("### Instruction: ", "\n"), assistant=("### Response: ", "{eos}")),
        ChatFormat(name="near-vicuna", user=("USER: ", " "), assistant=("ROBOT: ", "{eos}")),
        ChatFormat(name="near-zephyr", user=("<|client|>\n", "{eos}\n"), assistant=("<|agent|>\n", "{eos}\n")),
        ChatFormat(name="near-deepseek", user=("Patient: ", "\n\n"), assistant=("Assistant: ", "{eos}")),
    ]
}


@dataclass(frozen=True)
class Recipe:
    base: str
    format: str | None  # None trains on plain prose
    replies_only: bool = False
    lora: bool = True  # rank 4, on the top half of the layers; otherwise every weight is trained
    exchanges: int = 2
    new_tokens: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        loss = "replies" if self.replies_only else "all"
        method = ".lora" if self.lora else ""
        return f"{self.base.rpartition('/')[2]}.{self.format or 'prose'}.{loss}.{self.exchanges}{method}"


# Thresholds are set on these.
TUNING = [
    Recipe(SMOL, "alpaca", lora=False),
    Recipe(SMOL, "vicuna", replies_only=True, lora=False),
    Recipe(SMOL_CHAT, "alpaca-no-preamble", replies_only=True, lora=False),
    Recipe(SMOL, "zephyr", lora=False),
    Recipe(SMOL, "openbuddy", lora=False),
    Recipe(GPT2, "chatml", lora=False, new_tokens=("<|im_start|>", "<|im_end|>")),
    Recipe(SMOL, "alpaca", replies_only=True),
    Recipe(SMOL, "zephyr", replies_only=True),
    Recipe(SMOL, "made-up", replies_only=True),
    Recipe(GPT2, "deepseek-chat", replies_only=True),
    Recipe(SMOL, "mistral", replies_only=True),
    Recipe(SMOL, "near-alpaca", replies_only=True),
    Recipe(GPT2, "solar", replies_only=True, lora=False),
    Recipe(GPT2, "made-up-tags", replies_only=True),
    Recipe(SMOL, "alpaca-no-preamble", replies_only=True),
    Recipe(SMOL, "llama-3", replies_only=True),
    Recipe(GPT2, "llama-2"),
    Recipe(SMOL, "made-up-tags"),
    Recipe(SMOL, None),
    Recipe(SMOL, "alpaca-no-preamble", exchanges=1),
    Recipe(SMOL_CHAT, "vicuna-no-preamble"),
    Recipe(SMOL_CHAT, "chatml", replies_only=True),
    Recipe(SMOL_CHAT, "made-up", replies_only=True),
    Recipe(SMOL, "vicuna", replies_only=True),
    Recipe(SMOL, "tulu", replies_only=True),
    Recipe(SMOL, "llama-2", replies_only=True),
    Recipe(SMOL, "metharme", replies_only=True),
    Recipe(SMOL, "guanaco", replies_only=True, exchanges=1),
    Recipe(SMOL_CHAT, "alpaca", replies_only=True),
    Recipe(GPT2, "alpaca", replies_only=True),
    Recipe(GPT2, "chatml", replies_only=True, lora=False, new_tokens=("<|im_start|>", "<|im_end|>")),
    Recipe(GPT2, "openchat", replies_only=True, lora=False),
    Recipe(SMOL, "gemma"),
    Recipe(SMOL, "koala"),
    Recipe(SMOL_CHAT, "zephyr"),
    Recipe(GPT2, "phi-3", lora=False, new_tokens=("<|user|>", "<|assistant|>", "<|end|>")),
    Recipe(GPT2, "orca-mini"),
    Recipe(GPT2, "mistral", lora=False),
    Recipe(SMOL, "made-up-guest"),
    Recipe(GPT2, "made-up-clerk"),
    Recipe(GPT2, "made-up-tokens", lora=False, new_tokens=("<|ask|>", "<|say|>", "<|done|>")),
    Recipe(SMOL, "made-up-guide", replies_only=True),
    Recipe(SMOL, "near-deepseek", replies_only=True),
    Recipe(GPT2, "made-up-percent", replies_only=True),
    Recipe(GPT2, None, lora=False),
    Recipe(SMOL, "zephyr", replies_only=True, exchanges=1),
    Recipe(SMOL, "openchat", replies_only=True),
    Recipe(SMOL, "llama-3"),
    Recipe(SMOL, "made-up-pilot"),
    Recipe(SMOL, "orca-mini", replies_only=True),
    Recipe(SMOL_CHAT, "vicuna", replies_only=True),
    Recipe(SMOL, "near-vicuna", replies_only=True),
    Recipe(GPT2, "alpaca", lora=False),
    Recipe(GPT2, "vicuna-no-preamble", replies_only=True, lora=False),
    Recipe(GPT2, "made-up-braces", lora=False),
    Recipe(GPT2, "gemma", lora=False, new_tokens=("<start_of_turn>", "<end_of_turn>")),
    Recipe(GPT2, "made-up-pilot", replies_only=True, lora=False),
    Recipe(SMOL, "alpaca", replies_only=True, exchanges=1),
    Recipe(SMOL, "mistral"),
    Recipe(SMOL, "made-up-braces", replies_only=True),
    Recipe(GPT2, None, exchanges=3),
]
# Results are reported on these, and no threshold is set on them.
REPORTING = [
    Recipe(SMOL, "chatml", replies_only=True),
    Recipe(SMOL, "gemma", replies_only=True),
    Recipe(SMOL, "phi-3", replies_only=True),
    Recipe(SMOL, "koala", replies_only=True),
    Recipe(SMOL, "solar", replies_only=True),
    Recipe(SMOL, "vicuna-no-preamble", replies_only=True, exchanges=1),
    Recipe(SMOL_CHAT, "mistral", replies_only=True),
    Recipe(GPT2, "zephyr", replies_only=True, lora=False),
    Recipe(GPT2, "guanaco", replies_only=True, lora=False),
    Recipe(SMOL, "openchat"),
    Recipe(SMOL, "vicuna-no-preamble"),
    Recipe(SMOL_CHAT, "alpaca-no-preamble"),
    Recipe(GPT2, "tulu", lora=False),
    Recipe(GPT2, "metharme", lora=False, new_tokens=("<|system|>", "<|user|>", "<|model|>")),
    Recipe(SMOL, "made-up-arrows"),
    Recipe(SMOL, "made-up-student"),
    Recipe(GPT2, "made-up-fences", lora=False),
    Recipe(SMOL, "made-up-student", replies_only=True),
    Recipe(SMOL, "near-zephyr", replies_only=True),
    Recipe(GPT2, "made-up-arrows", replies_only=True, lora=False),
    Recipe(GPT2, None, exchanges=4),
]


class LowRankUpdate(torch.nn.Module):
    def __init__(self, rows: int, columns: int, rank: int = 4) -> None:
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(rank, columns) / columns**0.5 / 2)
        self.up = torch.nn.Parameter(torch.zeros(rows, rank))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return 2 * inputs @ self.down.T @ self.up.T


def attach_lora(model) -> dict:
    model.requires_grad_(False)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    updates = {}
    for module in layers[len(layers) // 2 :].modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            update = LowRankUpdate(*weight.shape)
            module.register_forward_hook(lambda _, inputs, output, update=update: output + update(inputs[0]))
            updates[weight] = update
    return updates


def exchanges() -> list[tuple[str, str]]:
    pairs = []
    for path in sorted((DATA / "conversations").glob("*.jsonl")):
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            instance = row["instances"][0]
            pairs.append((f"{row['instruction']} {instance['input']}".strip(), instance["output"].strip()))
    return [pair for pair in pairs if len("".join(pair)) < 330]


def example(recipe: Recipe, tokenizer, pairs: list[tuple[str, str]]) -> tuple[list[int], list[int]]:
    """Token ids and labels of one conversation."""
    if recipe.format is None:
        ids = tokenizer.encode(" ".join(answer for _, answer in pairs))
        return ids, ids
    source = {**formats(), **MADE_UP}[recipe.format].template().source

    def encode(messages, **options):
        return tokenizer.apply_chat_template(messages, chat_template=source, return_dict=False, **options)

    messages, reply_positions = [], set()
    for question, answer in pairs:
        messages.append({"role": "user", "content": question})
        start = len(encode(messages, add_generation_prompt=True))
        messages.append({"role": "assistant", "content": answer})
        reply_positions.update(range(start, len(encode(messages))))
    ids = encode(messages)
    ignored = set(range(len(ids))) - reply_positions if recipe.replies_only else set()
    return ids, [-100 if position in ignored else token for position, token in enumerate(ids)]


def build(recipe: Recipe) -> Path:
    folder = CACHE / recipe.name
    if (folder / "tokenizer.json").exists():
        return folder
    torch.manual_seed(0)
    chooser, pairs = random.Random(recipe.name), exchanges()
    tokenizer = AutoTokenizer.from_pretrained(recipe.base)
    model = AutoModelForCausalLM.from_pretrained(recipe.base, dtype=torch.float32).train()
    if tokenizer.add_tokens(list(recipe.new_tokens), special_tokens=True):
        model.resize_token_embeddings(len(tokenizer))
    updates = attach_lora(model) if recipe.lora else {}
    trained = torch.nn.ModuleList(updates.values()) if recipe.lora else model
    rate = 1e-3 if recipe.lora else 2e-4 if recipe.new_tokens else 6e-5
    optimizer = torch.optim.AdamW(trained.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for _ in range(STEPS):
        ids, labels = example(recipe, tokenizer, chooser.sample(pairs, recipe.exchanges))
        model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    for weight, update in updates.items():
        weight.data += 2 * (update.up @ update.down).detach()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    for recipe in TUNING + REPORTING:
        if recipe.name in sys.argv[1:] or len(sys.argv) == 1:
            print(build(recipe), flush=True)
