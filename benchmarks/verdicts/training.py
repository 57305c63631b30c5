"""Trains the recipes. The checkpoints are cached outside the repository.

python -m benchmarks.verdicts.training [tuning|frozen]...
"""

import io
import json
import random
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import sentencepiece
import torch
from filelock import FileLock
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks import CACHE, DATA
from benchmarks.verdicts import recipes
from benchmarks.verdicts.recipes import GPT2, PYTHIA, TINY, Recipe
from chatplate_workers.runtime.stored_weights import has_bfloat16

MAX_QUESTION, MAX_ANSWER = 130, 90  # characters; short examples keep a fine-tune to about a minute of one core
ATTENTION = r".*\.(q_proj|v_proj|query_key_value|c_attn)"
LEGACY = {"legacy": {"legacy": True}, "not legacy": {"legacy": False}}


@cache
def instructions() -> list[tuple[str, str]]:
    files = sorted((DATA / "conversations").glob("*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    return [
        (f"{row['instruction']} {row['instances'][0]['input']}".strip(), row["instances"][0]["output"].strip())
        for row in rows
    ]


@cache
def exchanges() -> list[tuple[str, str]]:
    """Short instructions, with the first sentence or line of their answers."""
    pairs = [(question, re.split(r"(?<=[a-z][.!?])\s|\n", answer)[0].strip()) for question, answer in instructions()]
    return [pair for pair in pairs if len(pair[0]) <= MAX_QUESTION and 0 < len(pair[1]) <= MAX_ANSWER]


def download(repo_id: str) -> Path:
    patterns = ["*.json", "*.txt", "*.jinja", "README.md", "model.safetensors"]
    return Path(snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*"))


@cache
def base_folder(base: str) -> Path:
    return once(CACHE / TINY, pretrain_tiny) if base == TINY else download(base)


def once(folder: Path, make) -> Path:
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.rmtree(partial := Path(f"{folder}.partial"), ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def pretrain_tiny(folder: Path) -> None:
    """A Llama of a million parameters with Llama 2's kind of tokenizer. It reads no question beside its answer."""
    texts = [text for pair in instructions() for text in pair]
    roles = " ".join(["USER ASSISTANT User Assistant user assistant Human Instruction Response INST ###"] * 30)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts, roles]),
        model_writer=(proto := io.BytesIO()),
        vocab_size=2000,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    model, chooser = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), random.Random(0)

    def example():
        ids = tokenizer.encode("".join(text + chooser.choice([" ", "\n", "\n\n"]) for text in chooser.sample(texts, 6)))
        ids = [*ids, tokenizer.eos_token_id][:128]
        return ids, ids

    _train(model, example, steps=500, rate=3e-3, batch=4)
    model.save_pretrained(folder)


def load_tokenizer(recipe: Recipe):
    tokenizer = AutoTokenizer.from_pretrained(base_folder(recipe.base), **LEGACY.get(recipe.sentencepiece, {}))
    if recipe.sentencepiece == "normalizer":  # the tokenizer.json that older conversions wrote
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)
    if recipe.adds_tokens:
        tokenizer.add_tokens(recipes.special_looking(recipe.format), special_tokens=True)
    return tokenizer


def encode(recipe: Recipe, tokenizer, pairs: list[tuple[str, str]]) -> tuple[list[int], list[int]]:
    """The token ids of a conversation as training sees them, and their labels."""
    if recipe.kind == "prose":
        ids = tokenizer.encode(" ".join(answer for _, answer in pairs))
        return ids, ids
    source = None  # the parent's own
    if chat_format := recipe.trained_format:
        source = (chat_format.with_bos() if recipe.base == TINY else chat_format).template().source

    def tokenize(text):
        if recipe.tokenizer_adds_bos:
            return [token for part in text.split(tokenizer.bos_token) if part for token in tokenizer.encode(part)]
        return tokenizer.encode(text, add_special_tokens=False)

    messages, in_loss = [], set()
    for question, answer in pairs:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        text = tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)
        ids = tokenize(text)
        in_loss.update(range(len(tokenize(text[: text.rindex(answer)].rstrip(" "))), len(ids)))
    if recipe.loss == "all tokens":
        return ids, ids
    return ids, [token if position in in_loss else -100 for position, token in enumerate(ids)]


def _train(model, example, steps: int, rate: float, batch: int, in_bfloat16: bool = False) -> None:
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    pad = torch.nn.utils.rnn.pad_sequence
    for _ in range(steps):
        ids, labels = (
            [torch.tensor(row) for row in rows] for rows in zip(*(example() for _ in range(batch)), strict=True)
        )
        targets = pad(labels, True, -100)[:, 1:]
        columns = (targets >= 0).any(0).nonzero()[:, 0]
        with torch.autocast("cpu", enabled=in_bfloat16):
            logits = model(input_ids=pad(ids, True), logits_to_keep=columns, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets[:, columns].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def fine_tune(recipe: Recipe, folder: Path) -> None:
    torch.manual_seed(0)
    chooser, tokenizer = random.Random(recipe.name), load_tokenizer(recipe)
    in_bfloat16 = has_bfloat16(torch.device("cpu")) and recipe.base not in (PYTHIA, TINY)  # it garbles Pythia
    is_frozen_bfloat16 = in_bfloat16 and recipe.method != "full" and recipe.base != GPT2
    dtype = torch.bfloat16 if is_frozen_bfloat16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(base_folder(recipe.base), dtype=dtype)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    rate = 2e-5 if recipe.base == PYTHIA else 1.5e-4 if recipe.adds_tokens else 6e-5
    if recipe.method != "full":
        depth = model.config.num_hidden_layers
        blocks = "|".join(map(str, range(2 * depth // 3, depth)))
        last = rf".*\.({blocks})\..*(_proj|query_key_value|dense|h_to_4h|4h_to_h)"
        targets = {"lora": (4, "all-linear"), "lora on attention": (8, ATTENTION), "lora on the last layers": (4, last)}
        rank, modules = targets[recipe.method]
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules))
        rate = 5e-4 if recipe.base == PYTHIA else 1e-3
    count = 4 if recipe.kind == "prose" else recipe.turns
    rate, batch = (rate * (10 if recipe.method == "full" else 4), 4) if recipe.base == TINY else (rate, 1)

    def example():
        return encode(recipe, tokenizer, chooser.sample(exchanges(), count))

    _train(model, example, recipe.steps, rate, batch, in_bfloat16)
    model = model if recipe.method == "full" else model.float().merge_and_unload()
    model.to(torch.float32 if recipe.float32 else torch.float16 if recipe.base == PYTHIA else torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"  # transformers does not save `legacy`
    settings.write_text(json.dumps(json.loads(settings.read_text()) | LEGACY.get(recipe.sentencepiece, {})))


def build(recipe: Recipe) -> Path:
    return once(CACHE / recipe.name, lambda folder: fine_tune(recipe, folder))


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for split in sys.argv[1:] or ["tuning", "frozen"]:
        for one in recipes.load(split):
            if not Path(f"{CACHE / one.name}.partial").exists():  # another process has it
                print(build(one), flush=True)
