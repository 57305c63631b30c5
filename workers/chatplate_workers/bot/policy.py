"""What the Hub says, right now, against opening a pull request. A failed read raises: it is never a yes."""

import re
from contextlib import suppress

from huggingface_hub import Discussion

from chatplate.errors import InvalidInputError, NotFoundError
from chatplate.hub.checkpoint import Checkpoint, open_on_hub
from chatplate.hub.client import hub_api
from chatplate.services.pull_request_text import TITLE

_ABOUT_A_TEMPLATE = re.compile(r"chat[\s_-]*template", re.IGNORECASE)


def pull_requests(repo_id: str) -> list[Discussion]:
    """In every status: a closed one is a no for good."""
    with hub_api(repo_id) as api:
        return list(api.get_repo_discussions(repo_id, discussion_type="pull_request"))


def ours_among(listed: list[Discussion]) -> Discussion | None:
    """By title and not by author, so that a new bot account or another Chatplate does not repeat one."""
    return next((pull_request for pull_request in listed if pull_request.title == TITLE), None)


def objection(head: Checkpoint, verified_commit: str, listed: list[Discussion]) -> str | None:
    if head.shipped_template:
        return "The repository has a template now."
    if head.revision != verified_commit:
        return "The repository has changed since it was verified. Verify it again."
    for pull_request in listed:
        if pull_request.status in ("open", "draft") and _adds_template(head.name, pull_request):
            return f"Pull request #{pull_request.num} already offers a template."
    return None


def _adds_template(repo_id: str, pull_request: Discussion) -> bool:
    if _ABOUT_A_TEMPLATE.search(pull_request.title):
        return True
    with suppress(NotFoundError, InvalidInputError):  # its ref was deleted, or its files do not parse
        return open_on_hub(repo_id, f"refs/pr/{pull_request.num}").shipped_template is not None
    return False
