"""Keeps a text-only template out of a checkpoint that reads images, video or audio."""

import re
from collections.abc import Mapping

from chatplate.chat.checks import probes
from chatplate.chat.checks.prober import NOW, STAND_IN_TOKENS
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all
from chatplate.errors import InvalidInputError
from chatplate.hub.checkpoint import Checkpoint
from chatplate.hub.template_files import TemplateFiles

_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"}
_MEDIA_CONFIGS = {"vision_config", "audio_config", "image_token_id", "image_token_index", "vision_tower"}
_MEDIA_TOKEN = re.compile("im(a)?g|vision|video|audio|media", re.IGNORECASE)


def is_multimodal(checkpoint: Checkpoint) -> bool:
    """Whether its own files show a processor, or a vision or audio model. An adapter's base is not opened."""
    config = checkpoint.settings("config.json")
    has_processor = not checkpoint.files.isdisjoint(_PROCESSOR_FILES)
    return has_processor or any(config.get(key) is not None for key in _MEDIA_CONFIGS)


def require_media_kept(name: str, source: str, old: TemplateFiles) -> None:
    """Raises unless `source` writes images, video and audio with the tokens that the `old` templates use."""
    table = old.load_tokenizer()
    variables, known = (table.special_tokens, table.control_tokens) if table else (STAND_IN_TOKENS, {})
    new = _placeholders(source, variables)
    wanted = [_placeholders(one, variables) for one in {copy.source for copy in old.copies if copy.name == "default"}]
    wanted = [one for one in wanted if any(one.values())]
    if wanted:
        # Copies may disagree, and agreeing with one of them is enough.
        lost = min(([kind for kind in one if not one[kind] <= new[kind]] for one in wanted), key=len)
    else:
        written = (token for tokens in new.values() for token in tokens if token in known or not known)
        lost = [] if any(map(_MEDIA_TOKEN.search, written)) else ["image"]
    if lost:
        raise InvalidInputError(
            f"{name} reads more than text, and this template would lose each {lost[0]} in a message, so it was not "
            "written. Use one that writes the processor's placeholder tokens, such as its base model's.",
            code="loses_media",
        )


def _placeholders(source: str, variables: Mapping[str, str]) -> dict[str, set[str]]:
    """For each kind of part, the delimiters that it adds to a prompt."""
    kinds, text = ("image", "video", "audio"), probes.text_parts(probes.QUESTION)
    contents = [text, *([{"type": kind}, *text] for kind in kinds)]
    chats = [
        Chat([probes.say("user", one)], add_generation_prompt=True, variables=variables, now=NOW) for one in contents
    ]
    plain, *others = (set(DELIMITER.findall(output.text)) for output in render_all(source, chats))
    return {kind: delimiters - plain for kind, delimiters in zip(kinds, others, strict=True)}
