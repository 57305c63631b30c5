"""The checkpoints of the evaluation, each with its ground truth: fine-tunes, real models and variants of those."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import CACHE, SMOL, SMOL_CHAT
from benchmarks.verdicts import recipes, training
from benchmarks.verdicts.recipes import FAMILIES, GPT2, PYTHIA, TINY, Recipe
from chatplate.chat.catalogue import formats
from chatplate.chat.formats import ChatFormat

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
# Each one's format, its family, and its base where that can be had.
REAL_CHAT = {
    SMOL_CHAT: ("chatml", "smollm2", SMOL),
    GRANITE: ("granite", "granite", None),
    VISION: ("idefics", "smollm2", SMOL_CHAT),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("chatml", "smollm2", "HuggingFaceTB/SmolLM2-360M"),
    "allenai/OLMo-2-0425-1B-Instruct": ("tulu", "olmo", None),
    "HuggingFaceTB/SmolVLM-500M-Instruct": ("idefics", "smollm2", None),
    "HuggingFaceTB/SmolLM-135M-Instruct": ("chatml", "smollm2", "HuggingFaceTB/SmolLM-135M"),
}
UNSEEN_CHAT = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": "chatml"}  # never in the fit
REAL_BASES = {SMOL: "smollm2", PYTHIA: "pythia", "openai-community/gpt2": "gpt2"}
# These are near a short fine-tune, or know formats from pretraining. For them, `inconclusive` is right too.
UNCLEAR_BASES = {
    TINY: "sentencepiece",
    GPT2: "gpt2",
    "HuggingFaceTB/SmolLM-135M": "smollm2",
    "HuggingFaceTB/SmolLM2-360M": "smollm2",
    "EleutherAI/pythia-70m": "pythia",
    "openai-community/gpt2-medium": "gpt2",
}
CHATML_NAMES = {"<|start_of_role|>": "<|im_start|>", "<|end_of_text|>": "<|im_end|>"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    family: str
    kind: str
    format: ChatFormat | None  # None for one that is no chat model
    base: str | None = None
    recipe: Recipe | None = None
    repo_id: str | None = None
    hides_format: bool = False  # the catalogue lacks it
    renames: dict[str, str] = field(default_factory=dict)  # of special tokens

    @property
    def weights(self) -> str:
        """Variants of one model share this name."""
        return (self.repo_id or self.name).rpartition("/")[2]

    def folder(self) -> Path:
        if self.recipe:
            return training.build(self.recipe)
        return training.once(CACHE / f"{self.name}.stripped", lambda folder: strip(self.repo_id, folder, self.renames))


def fine_tunes(split: str) -> Iterator[Checkpoint]:
    for recipe in recipes.load(split):
        chat_format = formats()["chatml"] if recipe.kind == "parent's" else recipe.trained_format
        kind = "one slot changed" if recipe.kind == "catalogued" and not recipe.eos else recipe.kind
        yield Checkpoint(recipe.name, FAMILIES[recipe.base], kind, chat_format, recipe.base, recipe)


def real_models() -> Iterator[Checkpoint]:
    for repo_id, family in (REAL_BASES | UNCLEAR_BASES).items():
        yield Checkpoint(repo_id.rpartition("/")[2], family, "real base", None, repo_id=repo_id)
    for repo_id, (format_name, family, base) in REAL_CHAT.items():
        name, truth = repo_id.rpartition("/")[2], formats()[format_name]
        yield Checkpoint(name, family, "real chat", truth, base, repo_id=repo_id)
        yield Checkpoint(f"{name}.hidden", family, "real, hidden", truth, repo_id=repo_id, hides_format=True)
        tokens = [] if format_name == "tulu" else recipes.special_looking(truth)  # Tulu's are ordinary text
        made_up = {token: f"<|mark_{index}|>" for index, token in enumerate(tokens)}
        for label, renames in (("renamed", made_up), ("as-chatml", CHATML_NAMES if repo_id == GRANITE else {})):
            if renames:
                renamed = ChatFormat.model_validate_json(rename(truth.model_dump_json(), renames))
                yield Checkpoint(f"{name}.{label}", family, "real, renamed", renamed, repo_id=repo_id, renames=renames)


def unseen_models() -> Iterator[Checkpoint]:
    for repo_id, format_name in UNSEEN_CHAT.items():
        yield Checkpoint(repo_id.rpartition("/")[2], "smollm2", "real, unseen", formats()[format_name], repo_id=repo_id)


def rename(text: str, renames: dict[str, str]) -> str:
    return re.sub("|".join(map(re.escape, renames)), lambda found: renames[found[0]], text) if renames else text


def strip(repo_id: str, folder: Path, renames: dict[str, str] | None = None) -> Path:
    """Links a model into a folder without its template, card or name."""
    for path in (text_model() if repo_id == VISION else training.base_folder(repo_id)).iterdir():
        if path.name in ("config.json", "tokenizer_config.json"):
            settings = json.loads(rename(path.read_text(), renames))
            kept = {key: value for key, value in settings.items() if key not in ("chat_template", "_name_or_path")}
            (folder / path.name).write_text(json.dumps(kept))
        elif renames and path.suffix == ".json":
            (folder / path.name).write_text(rename(path.read_text(), renames))
        elif not path.name.startswith(("README", "chat_template")):
            (folder / path.name).symlink_to(path.resolve())
    return folder


@cache
def text_model() -> Path:
    """SmolVLM's language model as a checkpoint of its own."""

    def extract(folder: Path) -> None:
        source = training.download(VISION)
        weights = {
            name.replace("text_model.", ""): one for name, one in load_file(source / "model.safetensors").items()
        }
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source).text_config, dtype=torch.bfloat16)
        assert not model.load_state_dict(weights, strict=False).missing_keys
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
            (folder / name).write_bytes((source / name).read_bytes())

    return training.once(CACHE / "SmolVLM-text", extract)
