"""huggingface_hub, with time-outs and with its errors put in our words."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import httpx2
from huggingface_hub import HfApi, errors, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from chatplate.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    UnsupportedModelError,
    summarize,
)

TIMEOUT_SECONDS = 60


def _set_missing_timeouts(request: httpx2.Request) -> None:
    # API calls pass `timeout=None` themselves, which would override a time-out set on the client.
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: given.get(phase) or TIMEOUT_SECONDS for phase in ("connect", "read", "write", "pool")
    }


def _client_with_timeouts() -> httpx2.Client:
    client = default_client_factory()
    client.event_hooks["request"].append(_set_missing_timeouts)
    return client


@cache
def _api() -> HfApi:
    set_client_factory(_client_with_timeouts)
    return HfApi(library_name="chatplate")


def no_such_model(repo_id: str) -> NotFoundError:
    message = f"The Hub has no model {repo_id}. Check the spelling; if it is private, set HF_TOKEN."
    return NotFoundError(message, code="repository_not_found")


@contextmanager
def hub_api(repo_id: str) -> Iterator[HfApi]:
    """The client, for calls about one repository."""
    try:
        yield _api()
    except errors.GatedRepoError as error:  # before its base class, RepositoryNotFoundError
        raise UnsupportedModelError(
            f"{repo_id} is gated. Ask for access on its Hub page, then set HF_TOKEN.", code="gated"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise no_such_model(repo_id) from error
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(
            f"{repo_id} has no such revision. Give a branch, a tag or a full commit hash.",
            code="revision_not_found",
        ) from error
    except errors.HFValidationError as error:
        raise InvalidInputError(f"{repo_id} is not a Hub id. Write it as owner/name.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        answer = f"{status} {error.server_message or error.response.reason_phrase}".rstrip(".")
        if status in (408, 429) or status >= 500:
            raise UnavailableError(f"The Hub answered {answer} for {repo_id}. Try again later.") from error
        raise ForbiddenError(
            f"The Hub refused a request for {repo_id} ({answer}). "
            "Check that the repository exists and that HF_TOKEN gives access to it.",
            code="hub_refused",
        ) from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise UnavailableError(
            f"Cannot reach the Hub for {repo_id}: {summarize(error)}. Check the network and HF_ENDPOINT."
        ) from error
