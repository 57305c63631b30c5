"""huggingface_hub with time-outs and rate-limit tracking, and with its errors turned into ChatplateError."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from json import JSONDecodeError

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, set_client_factory
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import default_client_factory, hf_raise_for_status, parse_ratelimit_headers
from huggingface_hub.utils.tqdm import disable_progress_bars

from chatplate.errors import (
    ChatplateError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    UnsupportedModelError,
    summarize,
)
from chatplate.hub.tokens import token_advice
from chatplate.settings import load_settings

RESERVE = 0.25  # of each rate limit, which a scan leaves to the workers
MAX_WAIT_SECONDS = 3600
TRY_LATER = " Try again later."

_spent_until: dict[str, float] = {}  # by the Hub's name for the limit
# When each is reset, and how many requests it has above the reserve until then, and after.
_spare: dict[str, tuple[float, float, float]] = {}


def _wait_named_by(response: httpx2.Response) -> int:
    limit, named = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    return min(int(named) if named.isdecimal() else limit.reset_in_seconds if limit else 0, MAX_WAIT_SECONDS)


def _note_allowance(response: httpx2.Response) -> None:
    limit, reset = parse_ratelimit_headers(response.headers), time.monotonic() + _wait_named_by(response) + 1
    spare = 1.0
    if limit:
        quota = limit.limit or 40
        spare = limit.remaining - RESERVE * quota
        _spare[limit.resource_type] = reset, spare, (1 - RESERVE) * quota
    if response.status_code == 429 or spare <= 0:
        _spent_until[limit.resource_type if limit else ""] = reset


def seconds_until_allowed() -> float:
    """How long background work should wait before it calls the Hub."""
    return max(max(list(_spent_until.values()), default=0) - time.monotonic(), 0)


def spare_requests(most: int) -> int:
    """How many requests background work may start at once."""
    spares = (until if reset > time.monotonic() else after for reset, until, after in list(_spare.values()))
    return max(int(min([most, *spares])), 1)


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
    """Turns off huggingface_hub's progress bars and warnings."""
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@contextmanager
def streamed(url: str) -> Iterator[httpx2.Response]:
    """A GET for which huggingface_hub has no call. Use it inside `hub_api`."""
    with get_session().stream("GET", url, headers=build_hf_headers(library_name="chatplate")) as response:
        hf_raise_for_status(response)
        yield response


def no_such_model(repo_id: str) -> NotFoundError:
    message = f"The Hub has no model {repo_id}. Check the spelling; if it is private, {token_advice()}."
    return NotFoundError(message, code="repository_not_found")


@contextmanager
def hub_api(repo_id: str) -> Iterator[HfApi]:
    """The client, for calls about one repository. A transient failure raises UnavailableError."""
    try:
        yield _api()
    except errors.HFValidationError as error:
        raise InvalidInputError(f"{repo_id} is not a Hub id. Write it as owner/name.") from error
    except errors.HfHubHTTPError as error:
        raise _explain(error, repo_id) from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, JSONDecodeError) as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):  # a download hides the Hub's answer
            raise _explain(error.__cause__, repo_id) from error
        raise UnavailableError(
            f"Cannot reach the Hub for {repo_id}: {summarize(error)}. Check the network and HF_ENDPOINT."
        ) from error
    except (RecursionError, NotImplementedError):
        raise
    except (RuntimeError, OSError) as error:  # hf_xet raises the first for any failure, and a short file the second
        raise UnavailableError(
            f"A transfer for {repo_id} failed: {summarize(error)}. Check the network and the disk."
        ) from error


def _explain(error: errors.HfHubHTTPError, repo_id: str) -> ChatplateError:
    if isinstance(error, errors.GatedRepoError):  # before its base class, RepositoryNotFoundError
        message = f"{repo_id} is gated. Ask for access on its Hub page, then {token_advice()}."
        return UnsupportedModelError(message, code="gated")
    if isinstance(error, errors.RepositoryNotFoundError):
        return no_such_model(repo_id)
    if isinstance(error, errors.DisabledRepoError):
        return NotFoundError(f"The Hub has disabled {repo_id}. See its page there.", code="repository_not_found")
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"{repo_id} has no such revision. Give a branch, a tag or a full commit hash."
        return NotFoundError(message, code="revision_not_found")
    status = error.response.status_code
    answer = f"{status} {error.server_message or error.response.reason_phrase}"[:300].rstrip(".")
    if status == 402 or isinstance(error, errors.EgressLimitError):
        message = f"The Hub account's 30-day download allowance is used up ({answer}). Wait, or have it raised."
        return UnavailableError(message, code="download_limit")
    is_download = not error.response.url.path.startswith(httpx2.URL(f"{constants.ENDPOINT}/api/").path)
    if status in (408, 429) or status >= 500 or (status == 403 and is_download):  # a signed link can expire
        outage = UnavailableError(f"The Hub answered {answer} for {repo_id}.{TRY_LATER}")
        outage.retry_after = _wait_named_by(error.response) if status == 429 else 0
        return outage
    return ForbiddenError(
        f"The Hub refused a request for {repo_id} ({answer}). Check that the repository exists, and {token_advice()}.",
        code="not_on_hub" if status in (404, 410) else "hub_refused",
    )
