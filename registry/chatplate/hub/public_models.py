"""A public Hub model's templates and tokenizer, for a server that loads them at anyone's request."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from chatplate.chat.sandbox import Output
from chatplate.chat.template import has_unstorable_characters
from chatplate.chat.tokens import PromptToken, TokenTable
from chatplate.errors import ChatplateError, InvalidInputError, NotFoundError, UnavailableError
from chatplate.hub.checkpoint import CONFIGS_WITH_TEMPLATES, Checkpoint, open_on_hub

KEPT_MODELS = 4  # in each process. A tokenizer takes up to about 35 MB
KEPT_SECONDS = 300  # after which the Hub is asked again whether it is public
MAX_TEMPLATES = 16
WALL_SECONDS = 60
_children = threading.Semaphore(2)


@dataclass(frozen=True, eq=False)
class PublicModel:
    reference: str  # its id, `@` and the commit
    templates: Mapping[str, str]
    table: TokenTable  # which cannot encode: `tokens` does that, in a child process
    encoder: str | None = field(default=None, repr=False)

    def tokens(self, prompt: Output) -> list[PromptToken]:
        if self.encoder is None:
            raise InvalidInputError(f"{self.table.name} has no tokenizer.json. Name a model that has one.")
        request = {"encoder": self.encoder, "controls": self.table.control_tokens}
        answer = _ask(self.table.name, "tokenize", **request, text=prompt.text, spans=prompt.spans)
        return [PromptToken(**token) for token in answer["tokens"]]


def load(hub_id: str, revision: str | None) -> PublicModel:
    found = _look_up(hub_id, revision, int(time.monotonic() // KEPT_SECONDS))
    if isinstance(found, str):
        raise InvalidInputError(found, code="model_not_loaded")
    return _download(found)


@lru_cache(maxsize=256)
def _look_up(hub_id: str, revision: str | None, _period: int) -> Checkpoint | str:
    """The checkpoint, or why it cannot be loaded. That is kept too, so that no keystroke asks the Hub again."""
    # The server's own token may see more than a visitor should learn of.
    named = f"{hub_id}@{revision}" if revision else hub_id
    hidden = f"The Hub has no public model {named} that is not gated. Check its id."
    try:
        checkpoint = replace(open_on_hub(hub_id, revision), downloads=0)
        if checkpoint.restricted:
            return hidden
        _download(checkpoint)
    except UnavailableError:
        raise
    except ChatplateError as error:
        return hidden if isinstance(error, NotFoundError) or error.code in ("gated", "hub_refused") else str(error)
    return checkpoint


@lru_cache(maxsize=KEPT_MODELS)
def _download(checkpoint: Checkpoint) -> PublicModel:
    from chatplate.hub.cache import scratch_files  # huggingface_hub is slow to import

    reference = f"{checkpoint.name}@{checkpoint.revision}"
    configs = checkpoint.small_files | checkpoint.files.intersection(CONFIGS_WITH_TEMPLATES)
    wanted = [*checkpoint.template_files[:MAX_TEMPLATES], *(file for file in configs if file.endswith(".json"))]
    with scratch_files() as cache:
        paths = {file: str(replace(checkpoint, cache=cache).path(file)) for file in wanted}
        answer = _ask(checkpoint.name, "read", name=checkpoint.name, commit=checkpoint.revision, paths=paths)
    model = PublicModel(reference, answer["templates"], TokenTable(**answer["table"]), answer["encoder"])
    if checkpoint.has_gguf and not model.templates:
        model = _with_gguf_metadata(model, checkpoint)
    if has_unstorable_characters("".join([*model.templates.values(), *model.table.special_tokens.values()])):
        raise InvalidInputError(f"The files of {checkpoint.name} hold a NUL or an unpaired surrogate.")
    return model


def _with_gguf_metadata(model: PublicModel, checkpoint: Checkpoint) -> PublicModel:
    """Takes the template and special tokens from the Hub's summary of a GGUF file, with no download."""
    texts = {key: value for key, value in checkpoint.hub_gguf.items() if isinstance(value, str)}
    tokens = {key: value for key, value in texts.items() if key.endswith("_token")}
    templates = {"default": texts["chat_template"]} if "chat_template" in texts else {}
    return replace(model, templates=templates, table=replace(model.table, special_tokens=tokens))


def _ask(hub_id: str, task: str, **request: Any) -> dict[str, Any]:
    try:
        with _children:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "chatplate.hub.tokenizer_child", task],
                input=json.dumps(request).encode(),
                # The environment holds tokens, so the child gets only the way to its imports.
                env={"PYTHONPATH": ":".join(filter(None, sys.path)), "TOKENIZERS_PARALLELISM": "false"},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                timeout=WALL_SECONDS,
                check=True,
            )
    except subprocess.SubprocessError:
        raise InvalidInputError(
            f"The tokenizer of {hub_id} failed, or took too much time or memory. Name another model."
        ) from None
    answer: dict[str, Any] = json.loads(done.stdout)
    if "error" in answer:
        raise InvalidInputError(answer["error"])
    return answer
