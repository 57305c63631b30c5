"""huggingface_hub, with time-outs, an eye on the rate limits, and its errors put in our words."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import httpx2
from huggingface_hub import HfApi, errors, get_session, set_client_factory
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import default_client_factory, hf_raise_for_status, parse_ratelimit_headers
from huggingface_hub.utils.tqdm import disable_progress_bars

from chatplate.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    UnsupportedModelError,
    summarize,
)
from chatplate.settings import load_settings

RESERVE = 0.25  # of each rate limit, which a scan leaves to the workers
MAX_WAIT_SECONDS = 3600

_spent_until: dict[str, float] = {}  # by the Hub's name for the limit


def _wait_named_by(response: httpx2.Response) -> int:
    limit, named = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    return min(int(named) if named.isdecimal() else limit.reset_in_seconds if limit else 0, MAX_WAIT_SECONDS)


def _note_allowance(response: httpx2.Response) -> None:
    limit = parse_ratelimit_headers(response.headers)
    if response.status_code == 429 or (limit and limit.remaining <= RESERVE * (limit.limit or 40)):
        _spent_until[limit.resource_type if limit else ""] = time.monotonic() + _wait_named_by(response) + 1


def seconds_until_allowed() -> float:
    """How long work that can wait should keep off the Hub."""
    return max(max(_spent_until.values(), default=0) - time.monotonic(), 0)


def _client() -> httpx2.Client:
    client, seconds = default_client_factory(), load_settings().hub_timeout

    def set_timeouts(request: httpx2.Request) -> None:
        # API calls pass `timeout=None` themselves, which would override a time-out set on the client.
        request.extensions["timeout"] = httpx2.Timeout(seconds).as_dict()

    client.event_hooks["request"].append(set_timeouts)
    client.event_hooks["response"].append(_note_allowance)
    return client


@cache
def _api() -> HfApi:
    set_client_factory(_client)
    return HfApi(library_name="chatplate")


def be_quiet() -> None:
    """We report progress and failures ourselves."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@contextmanager
def streamed(url: str) -> Iterator[httpx2.Response]:
    """A GET for which huggingface_hub has no call. Use it inside `hub_api`."""
    with get_session().stream("GET", url, headers=build_hf_headers(library_name="chatplate")) as response:
        hf_raise_for_status(response)
        yield response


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
            outage = UnavailableError(f"The Hub answered {answer} for {repo_id}. Try again later.")
            outage.retry_after = _wait_named_by(error.response) if status == 429 else 0
            raise outage from error
        raise ForbiddenError(
            f"The Hub refused a request for {repo_id} ({answer}). "
            "Check that the repository exists and that HF_TOKEN gives access to it.",
            code="hub_refused",
        ) from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise UnavailableError(
            f"Cannot reach the Hub for {repo_id}: {summarize(error)}. Check the network and HF_ENDPOINT."
        ) from error
