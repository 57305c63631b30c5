"""Lock files: for each model of an evaluation, a commit and the template that was verified for it."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from chatplate.chat.checks.findings import refusal_for
from chatplate.chat.template import sha256_of
from chatplate.errors import InvalidInputError
from chatplate.files import read_lines, read_text
from chatplate.hub.ids import is_hub_id, without_address
from chatplate.schemas import Lookup


class Pin(BaseModel):
    """One model's entry in a lock file."""

    asked: str  # the line of the list
    model: str
    revision: str
    status: Literal["shipped", "verified", "base_model"]
    sha256: str | None  # of the template; a base model has none
    template: str | None
    stop_tokens: list[str]
    digest: str | None = None  # of all the other fields. A lock of version 1 has none

    def own_digest(self) -> str:
        return sha256_of(json.dumps(self.model_dump(exclude={"digest"}), sort_keys=True))


class Lock(BaseModel):
    version: Literal[1, 2] = 1
    models: list[Pin]

    def faults(self, asked: Sequence[str]) -> Iterator[str]:
        """Checks the lock against its own hashes and the list of models, with no network."""
        pinned, listed = Counter(pin.asked.lower() for pin in self.models), set(map(str.lower, asked))
        yield from (f"{line} is in the list, but not in the lock." for line in asked if line.lower() not in pinned)
        yield from (f"{line} is in the lock twice. Run `chatplate lock`." for line in pinned if pinned[line] > 1)
        for pin in self.models:
            if pin.asked.lower() not in listed:
                yield f"{pin.asked} is in the lock, but not in the list."
            if fault := _fault(pin, self.version) or _refusal(pin):
                yield fault

    def notes(self) -> Iterator[str]:
        """Yields warnings that are no faults, such as a Hub cache that holds another commit than the pinned one."""
        from huggingface_hub import try_to_load_from_cache

        if self.version == 1:
            yield "This older lock has no digests, so an edited revision or stop token passes. Run `chatplate lock`."
        for pin in self.models:
            model, _, revision = pin.asked.partition("@")
            cached = try_to_load_from_cache(model, "config.json", revision=revision or None)
            if isinstance(cached, str) and (commit := Path(cached).parent.name) != pin.revision:
                yield f"This machine's cache has {pin.asked} at {commit[:12]}. Load it with revision={pin.revision}."


def _fault(pin: Pin, version: int) -> str | None:
    if pin.sha256 != (None if pin.template is None else sha256_of(pin.template)):
        return f"The template of {pin.model} does not have its hash: the lock was edited."
    model, _, revision = pin.asked.lower().partition("@")
    if model != pin.model.lower() or (re.fullmatch("[0-9a-f]{40}", revision) and revision != pin.revision):
        return f"{pin.asked} is pinned to {pin.model}@{pin.revision}: the lock was edited."
    if (pin.template is None) != (pin.status == "base_model"):
        return f"{pin.model} has a template that does not suit its status: the lock was edited."
    if (version > 1 or pin.digest) and pin.digest != pin.own_digest():
        return f"The entry for {pin.model} does not have its digest: the lock was edited. Run `chatplate lock`."
    return None


def _refusal(pin: Pin) -> str | None:
    """Why a pinned template is unsafe. The lock may be older than the security checks, so they run again."""
    refusal = pin.template and _refusal_of_source(pin.template)
    return f"{pin.model}: {refusal} Verify it again, and run `chatplate lock`." if refusal else None


@lru_cache(maxsize=256)
def _refusal_of_source(source: str) -> str | None:
    from chatplate.chat.checks.suite import security_findings

    return refusal_for(security_findings(source))


def read_model_list(path: Path) -> list[str]:
    """Reads one `owner/name[@revision]` a line. `#` starts a comment."""
    asked: dict[str, str] = {}
    for number, line in read_lines(path):
        if entry := without_address(line.partition("#")[0].strip()):
            model, _, revision = entry.partition("@")
            if not is_hub_id(model) or len(revision.split()) > 1 or len(entry) > 300:
                raise InvalidInputError(f"{path}, line {number}: {entry[:80]!r} is not owner/name[@revision]. Fix it.")
            asked.setdefault(entry.lower(), entry)
    if not asked:
        raise InvalidInputError(f"{path} lists no models. Put one owner/name on each line.")
    return list(asked.values())


def unusable_reason(asked: str, lookup: Lookup) -> str | None:
    """Why a lookup cannot be relied on for what was asked."""
    if lookup.verdict is None:
        return f"{asked} has no verdict in the registry. Queue a verification with `chatplate jobs submit`."
    if lookup.refusal:
        return f"{asked} has no verified template. {lookup.refusal}"
    if lookup.moved_on and asked.partition("@")[2] in ("", "main"):
        return (
            f"{asked} has changed since it was verified. Verify it again, or ask for {lookup.model}@{lookup.revision}."
        )
    if lookup.template is None and lookup.status != "base_model":
        return f"{asked} has no verified template: its verdict is {lookup.verdict}."
    return None


def pin(asked: str, lookup: Lookup) -> Pin:
    template = {
        "sha256": lookup.template and lookup.template.sha256,
        "template": lookup.template and lookup.template.source,
    }
    made = Pin.model_validate(
        {**lookup.model_dump(include={"model", "revision", "status", "stop_tokens"}), "asked": asked, **template}
    )
    made.digest = made.own_digest()
    return made


def read_lock(path: Path) -> Lock:
    try:
        return Lock.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise InvalidInputError(f"{path} is not a lock file ({cause}). Run `chatplate lock`.") from error


def pinned(path: Path, model: str, revision: str | None) -> Pin:
    lock = read_lock(path)
    pins = [one for one in lock.models if one.model.lower() == model.lower()]
    found = next((one for one in pins if revision in (None, one.revision, one.asked.partition("@")[2] or "main")), None)
    if found is None:
        held = f"It has it at {pins[0].revision}: load that revision." if pins else "Add it, and run `chatplate lock`."
        raise InvalidInputError(
            f"{path} does not pin {model}{f' at {revision}' if revision else ''}. {held}", code="not_pinned"
        )
    if fault := _fault(found, lock.version):
        raise InvalidInputError(fault, code="lock_edited")
    if refusal := _refusal(found):
        raise InvalidInputError(refusal, code="unsafe_template")
    return found
