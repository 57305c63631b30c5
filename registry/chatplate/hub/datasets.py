"""Finds the files of a training set: one file, a folder, or a dataset on the Hub."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from chatplate.chat.dataset_files import SUFFIXES, suffix_of
from chatplate.chat.datasets import Dataset
from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.hub.ids import is_hub_id
from chatplate.hub.token_tables import listed

_ADDRESS = re.compile(r"(?:https?://(?:huggingface|hf)\.co|hf:/)/datasets/")
_NOT_DATA = re.compile(r"(?:^|/)(?:\.|__|(?:dataset_infos?|dataset_dict|state|config)\.json$)")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def open_dataset(reference: str, columns: Mapping[str, str], split: str | None, subset: str | None) -> Dataset:
    """Opens a file, a folder or `owner/name[@revision]` on the Hub, whose files are downloaded as they are read."""
    if os.path.isdir(path := Path(os.path.expanduser(reference))):
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return Dataset(reference, _choose(reference, names, [], split, subset), path.joinpath, columns)
    repo_id, _, revision = _ADDRESS.sub("", reference).rstrip("/").partition("@")
    is_file = os.path.lexists(path) or suffix_of(repo_id) in (*SUFFIXES, ".yaml", ".yml", ".txt")
    if is_file or "/" not in repo_id or not is_hub_id(repo_id):
        if split or subset:
            raise InvalidInputError(f"--split and --subset choose among a dataset's files, and {reference} is one.")
        return Dataset(path.name, [str(path)], columns=columns)
    from chatplate.hub.client import be_quiet, hub_api

    be_quiet()
    try:
        with hub_api(repo_id) as api:
            found = api.dataset_info(repo_id, revision=revision or None)
    except NotFoundError as error:
        if error.code != "repository_not_found":
            raise
        raise NotFoundError(
            f"{repo_id} is neither a file nor a dataset on the Hub. Check the spelling; if it is private, set HF_TOKEN."
        ) from error

    def fetch(name: str) -> Path:
        with hub_api(repo_id) as api:
            return Path(api.hf_hub_download(repo_id, name, repo_type="dataset", revision=found.sha))

    names = [sibling.rfilename for sibling in found.siblings or []]
    configs = found.card_data.get("configs") if found.card_data else None
    return Dataset(repo_id, _choose(repo_id, names, configs, split, subset), fetch, columns)


def _choose(dataset: str, names: Sequence[str], configs: Any, split: str | None, subset: str | None) -> list[str]:
    """Chooses a split's files by the card's `configs`, or else by their names, as datasets does."""
    names = sorted(name for name in names if suffix_of(name) in SUFFIXES and not _NOT_DATA.search(name))
    subsets = {str(one.get("config_name")): one for one in listed(configs) if isinstance(one, dict)}
    config: dict[str, Any] = {"data_dir": subset}
    if subsets:
        default = next((name for name, one in subsets.items() if one.get("default")), "default")
        config = _pick(dataset, "subset", subsets, subset, default)
    folder = str(config.get("data_dir") or "").strip("/")
    names = [name for name in names if not folder or f"{name}/".startswith(f"{folder}/")]
    splits = _declared_splits(names, config, folder) or _named_splits(names, split)
    if not (files := _pick(dataset, "split", splits, split, "train") if names else []):
        where = f" in {folder}" if folder else ""
        raise NotFoundError(f"{dataset} has no JSON Lines, JSON, CSV or Parquet files{where}. Name a file.")
    # A set is often kept in two formats.
    commonest = max(SUFFIXES, key=[suffix_of(name) for name in files].count)
    return [name for name in files if suffix_of(name) == commonest]


def _pick(dataset: str, kind: str, choices: dict[str, Any], named: str | None, default: str) -> Any:
    if (choice := named or (next(iter(choices)) if len(choices) == 1 else default)) not in choices:
        known = ", ".join(name[:60] for name in list(choices)[:20])
        raise InvalidInputError(f"{dataset} has no {kind} named {choice}. Choose with --{kind}, from: {known}.")
    return choices[choice]


def _declared_splits(names: list[str], config: dict[str, Any], folder: str) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for entry in listed(config.get("data_files")):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns = [Path(folder, str(path)).as_posix().replace("**/", "*") for path in listed(paths)]
        splits.setdefault(str(split), []).extend(
            name for name in names if any(fnmatchcase(name, one) for one in patterns)
        )
    return splits


def _named_splits(names: list[str], asked: str | None) -> dict[str, list[str]]:
    words = ({asked: re.escape(asked)} if asked else {}) | _SPLIT_WORDS
    splits = {
        split: [name for name in names if re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", name, re.IGNORECASE)]
        for split, pattern in words.items()
    }
    return {split: files for split, files in splits.items() if files} or {"train": names}
