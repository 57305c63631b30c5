"""Reads the Hub for reasons not to send a pull request. A failed read raises, so it never permits one."""

import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from huggingface_hub import Discussion, DiscussionComment, DiscussionTitleChange, DiscussionWithDetails, hf_hub_url

from chatplate.errors import ChatplateError, InvalidInputError, NotFoundError
from chatplate.hub import gguf
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.client import hub_api, streamed
from chatplate.hub.lineage import read_card
from chatplate.services.proposals import HAS_TEMPLATE
from chatplate.services.pull_request_text import TITLE, asks_to_opt_out

GGUF_HEADER_BYTES = 32 * 2**20
MAX_GGUFS = 4
MAX_DECLINED = 50  # closed pull requests that are read for an earlier title
_ABOUT_A_TEMPLATE = re.compile(r"(chat|prompt)[\s_-]*template", re.IGNORECASE)
_NOT_THE_MODEL = re.compile(
    r"(.*/)?(\.gitattributes|licen[cs]e[^/]*|notice|events\.out\.[^/]*)|.*\.(md|pdf|png|jpe?g|gif|svg|webp)",
    re.IGNORECASE,
)


def pull_requests(repo_id: str) -> list[Discussion]:
    """A repository's pull requests in every status, since a closed one is a refusal for good."""
    with hub_api(repo_id) as api:
        return list(api.get_repo_discussions(repo_id, discussion_type="pull_request"))


def details(repo_id: str, number: int) -> DiscussionWithDetails:
    with hub_api(repo_id) as api:
        return api.get_discussion_details(repo_id, number)


def ours_among(listed: list[Discussion]) -> Discussion | None:
    """Finds our pull request by its title, so that a new bot account or another Chatplate does not repeat it."""
    declined = [one for one in listed if one.status == "closed"][:MAX_DECLINED]
    titled = (one for one in listed if one.title == TITLE)
    return next(chain(titled, filter(_had_our_title, declined)), None)


def _had_our_title(pull_request: Discussion) -> bool:
    return find_ours(pull_request.repo_id, pull_request.num) is not None


def find_ours(repo_id: str, number: int) -> DiscussionWithDetails | None:
    """Our pull request with this number. None if it is deleted, or if the repository was made anew with another."""
    try:
        found = details(repo_id, number)
    except ChatplateError as error:
        if error.code not in ("not_on_hub", "repository_not_found"):
            raise
        return None
    titles = (event.old_title for event in found.events if isinstance(event, DiscussionTitleChange))
    return found if found.is_pull_request and TITLE in (found.title, *titles) else None


def reason_not_to_send(head: Checkpoint, listed: list[Discussion]) -> str | None:
    if has_template(head):
        return HAS_TEMPLATE
    if card_opts_out(head):
        return "Its card opts out."
    for pull_request in listed:
        if pull_request.status in ("open", "draft") and _adds_template(head, pull_request):
            return f"Pull request #{pull_request.num} already offers a template."
    return None


def card_opts_out(head: Checkpoint) -> bool:
    return read_card(head).metadata.get("chatplate") is False


def _adds_template(head: Checkpoint, pull_request: Discussion) -> bool:
    if _ABOUT_A_TEMPLATE.search(pull_request.title):
        return True
    try:
        return _has_template_file(open_on_hub(head.name, f"refs/pr/{pull_request.num}", head.cache))
    except NotFoundError as error:
        if error.code != "revision_not_found":  # its ref can be deleted
            raise
        return False
    except InvalidInputError:  # its files do not parse
        return "chat_template" in (details(head.name, pull_request.num).diff or "")


def has_template(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has a template anywhere, GGUF files included."""
    ggufs = [checkpoint.gguf_file] if checkpoint.gguf_file else sorted(_ggufs(checkpoint))[:MAX_GGUFS]
    return _has_template_file(checkpoint) or any(_gguf_has_one(checkpoint, file) for file in ggufs)


def _ggufs(checkpoint: Checkpoint) -> set[str]:
    return {file for file in checkpoint.files if file.lower().endswith(".gguf")}


def _has_template_file(checkpoint: Checkpoint) -> bool:
    """Whether it has a template outside GGUF files, which `shipped_template` would download whole."""
    return bool(replace(checkpoint, files=checkpoint.files - _ggufs(checkpoint)).shipped_template)


def _gguf_has_one(checkpoint: Checkpoint, file: str) -> bool:
    url = hf_hub_url(checkpoint.name, file, revision=checkpoint.revision)
    with tempfile.NamedTemporaryFile() as start:
        with hub_api(checkpoint.name), streamed(url) as response:
            start.write(next(response.iter_bytes(GGUF_HEADER_BYTES), b""))
        start.flush()
        with suppress(InvalidInputError):
            return bool(gguf.templates_in(gguf.read_metadata(Path(start.name))))
    return True  # one that cannot be read may hold one


def is_same_model(head: Checkpoint, commit: str) -> bool:
    """Whether nothing but the card, pictures and logs have changed since that commit."""
    if head.revision == commit:
        return True
    try:
        then = open_on_hub(head.name, commit)
    except NotFoundError as error:
        if error.code != "revision_not_found":  # its history was rewritten
            raise
        return False
    files, old_files = ({file for file in one.files if not _NOT_THE_MODEL.fullmatch(file)} for one in (head, then))
    return files == old_files and all((etag := _etag(head, file)) and etag == _etag(then, file) for file in files)


def _etag(checkpoint: Checkpoint, file: str) -> str | None:
    with hub_api(checkpoint.name) as api:
        return api.get_hf_file_metadata(url=hf_hub_url(checkpoint.name, file, revision=checkpoint.revision)).etag


def last_opt_out(pull_request: DiscussionWithDetails) -> DiscussionComment | None:
    """The latest comment that asks to opt out. Anyone's counts: the Hub does not say who speaks for an owner."""
    comments = (event for event in reversed(pull_request.events) if isinstance(event, DiscussionComment))
    others = (comment for comment in comments if comment.author != pull_request.author and not comment.hidden)
    return next((comment for comment in others if asks_to_opt_out(comment.content)), None)
