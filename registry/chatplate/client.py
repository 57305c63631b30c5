"""A typed client of the registry. It needs neither torch nor transformers."""

import getpass
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from chatplate import errors, schemas
from chatplate.db.plain import Reader, open_reader
from chatplate.hub.ids import is_hub_id
from chatplate.services import version_reads
from chatplate.settings import Settings, load_settings

if TYPE_CHECKING:
    import httpx2

TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.5

_ERRORS: dict[int, type[errors.ChatplateError]] = {
    kind.http_status: kind
    for kind in (
        *(errors.InvalidInputError, errors.NotFoundError, errors.ConflictError),
        *(errors.UnauthorizedError, errors.ForbiddenError, errors.UnavailableError),
    )
}


class Client:
    """A client of the registry at `url`, else CHATPLATE_URL, else this machine's store. It raises ChatplateError.

    On a local SQLite store, the commonest reads call the functions that their routes call. The rest go through the
    REST API, which then runs in this process.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        settings = load_settings()
        # CHATPLATE_TOKEN goes only to the registry that it was set for.
        token = token or (settings.token if url in (None, settings.url) or not settings.url else None)
        url = url or settings.url
        if url and not url.lower().startswith(("http://", "https://")):
            raise errors.InvalidInputError("A registry's URL (CHATPLATE_URL) starts with http:// or https://.")
        if token and not re.fullmatch("[!-~]+", token := token.strip()):  # httpx would print it in its own error
            raise errors.InvalidInputError("The token (CHATPLATE_TOKEN) holds characters that none has. Copy it again.")
        self._settings, self._url, self._token = settings, url, token
        self._reads_directly = not url and (settings.database_url or "sqlite").startswith("sqlite")
        self.templates = VersionsClient(self, "templates", schemas.TemplateVersion, schemas.TemplateDiff)
        self.tools = VersionsClient(self, "tools", schemas.ToolSetVersion, schemas.ToolSetDiff)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_http" in vars(self):
            self._http.close()

    @cached_property
    def _store(self) -> Reader:
        return open_reader(self._settings.store_url())

    @cached_property
    def _http(self) -> "httpx2.Client":
        import ssl  # these are slow to import, and a local read needs neither

        import httpx2

        url, token = self._url, self._token
        try:
            return httpx2.Client(
                base_url=f"{(url or 'http://local').rstrip('/').removesuffix('/api/v1')}/api/v1",
                headers={"Authorization": f"Bearer {token}"} if token and url else {},
                timeout=TIMEOUT_SECONDS,
                # Reading the trusted certificates is slow, and plain HTTP needs none.
                verify=(url or "").lower().startswith("https") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                transport=None if url else _local_transport(self._settings),
            )
        except httpx2.InvalidURL as error:
            raise errors.InvalidInputError("The registry's URL (CHATPLATE_URL) is malformed. Correct it.") from error

    def send(self, method: str, path: Sequence[object], body: object = None, **query: Any) -> "httpx2.Response":
        """Calls any route. Each part of the path is quoted, so it stays one part."""
        import httpx2

        try:
            response = self._http.request(
                method,
                "/".join(quote(str(part) or " ", safe="").replace("..", "%2E%2E") for part in path),
                params={key: value for key, value in query.items() if value is not None},
                content=None if body is None else to_json(body),
                headers={} if body is None else {"Content-Type": "application/json"},
            )
        except httpx2.HTTPError as error:
            cause = errors.summarize(error)
            raise errors.UnavailableError(f"Cannot reach the registry: {cause}. Check CHATPLATE_URL.") from None
        except ValueError as error:
            raise errors.InvalidInputError(f"The request is not valid text ({errors.summarize(error)}).") from error
        if not response.is_success:
            raise _failure(response)
        return response

    def ask[ModelT: BaseModel](
        self, answer: type[ModelT], method: str, path: Sequence[object], body: object = None, **query: Any
    ) -> ModelT:
        """Calls a route, and parses its answer as this model."""
        try:
            return answer.model_validate_json(self.send(method, path, body, **query).content)
        except ValidationError as error:
            raise errors.UnavailableError("The answer is not a Chatplate registry's. Check CHATPLATE_URL.") from error

    def every[ModelT: BaseModel](self, item: type[ModelT], path: Sequence[object], **query: Any) -> Iterator[ModelT]:
        """Yields the items of every page of a list."""
        page: int | None = 1
        while page:
            listing = self.ask(schemas.Listing[item], "GET", path, page=page, limit=500, **query)  # type: ignore[valid-type]
            yield from listing.items
            page = listing.next_page

    def lookup(self, model: str, revision: str | None = None) -> schemas.Lookup:
        """Returns a model's verdict and verified template. Raises NotFoundError when there is no verdict."""
        if not is_hub_id(model) or "/" not in model:
            raise errors.InvalidInputError(f"{model[:200]!r} is not a Hub id. Write it as owner/name.")
        if self._reads_directly:
            from chatplate.services import answers

            return answers.look_up(self._store, model, revision, signed_in=True)
        return self.ask(schemas.Lookup, "GET", ["models", *model.split("/"), "template"], revision=revision)

    def lookup_many(self, models: Sequence[str]) -> list[schemas.Lookup]:
        """Looks up each `owner/name[@revision]`, in order. One with no verdict has the status `unknown`."""
        batches = (models[start : start + schemas.MAX_LOOKUPS] for start in range(0, len(models), schemas.MAX_LOOKUPS))
        return [one for batch in batches for one in self._look_up_batch(batch)]

    def _look_up_batch(self, models: Sequence[str]) -> list[schemas.Lookup]:
        try:
            request = schemas.LookupRequest.model_validate({"models": models})
        except ValidationError as error:
            raise errors.InvalidInputError(f"A model is not owner/name: {error.errors()[0]['msg']}.") from None
        if self._reads_directly:
            from chatplate.services import answers

            return answers.look_up_many(self._store, request, signed_in=True)
        return self.ask(schemas.Lookups, "POST", ["lookup"], request).items

    def lookup_hash(self, sha256: str, page: int = 1) -> schemas.HashLookup:
        return self.ask(schemas.HashLookup, "GET", ["hashes", sha256], page=page)

    def verify(self, model: str, **options: str | bool | None) -> schemas.JobStatus:
        """Queues a verification. The options are revision, template, tools, base and ignore_template."""
        return self.ask(schemas.JobStatus, "POST", ["verifications"], {"model": model, **options})

    def wait(self, job_id: str, timeout: float = 3600) -> schemas.JobStatus:
        """Polls a verification until it is done or has failed."""
        deadline = time.monotonic() + timeout
        while (job := self.ask(schemas.JobStatus, "GET", ["verifications", job_id])).state in ("queued", "running"):
            if time.monotonic() > deadline:
                raise errors.UnavailableError(f"Job {job_id} is still {job.state}. Wait longer, or start a worker.")
            time.sleep(POLL_SECONDS)
        return job

    def render(self, template: str, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Renders messages with a published template. `chatplate.render` needs no registry."""
        return self.ask(
            schemas.Rendered, "POST", ["render"], {"template": template, "messages": messages, **options}
        ).prompt

    def import_templates(
        self, model: str, revision: str | None = None, name: str | None = None
    ) -> list[schemas.Version]:
        return self.ask(
            schemas.VersionList, "POST", ["imports"], {"model": model, "revision": revision, "name": name}
        ).items


class VersionsClient[ModelT: BaseModel, DiffT: schemas.Diff]:
    """Templates, or tool sets. A reference is NAME, NAME@VERSION, NAME@TAG, NAME@SHA256 or a SHA256 alone."""

    def __init__(self, client: Client, kind: schemas.Kind, detail: type[ModelT], diff: type[DiffT]) -> None:
        self._client, self._kind, self._detail, self._diff = client, kind, detail, diff

    def push(self, name: str, content: object, **credit: str | None) -> tuple[ModelT, bool]:
        """Publishes Jinja source or a list of tools. Returns the version, and whether it is new."""
        body = {"source" if self._kind == "templates" else "tools": content, **credit}
        response = self._client.send("POST", [self._kind, name, "versions"], body)
        return self._detail.model_validate_json(response.content), response.status_code == 201

    def get(self, reference: str) -> ModelT:
        if store := self._local_store:
            return cast(ModelT, version_reads.describe(store, self._kind, reference))
        return self._client.ask(self._detail, "GET", self._path(reference))

    def source(self, reference: str) -> str:
        if store := self._local_store:
            return str(version_reads.find(store, self._kind, reference).source)
        return self._client.send("GET", [*self._path(reference), "raw"]).content.decode()

    def latest(self, search: str = "") -> Iterator[schemas.Version]:
        if not search and (store := self._local_store):
            return iter(version_reads.summaries(store, self._kind, version_reads.latest(store, self._kind)))
        return self._client.every(schemas.Version, [self._kind], q=search)

    def versions(self, name: str) -> Iterator[schemas.Version]:
        return self._client.every(schemas.Version, [self._kind, name, "versions"])

    def diff(self, old: str, new: str) -> DiffT:
        (_, name, _, version), (_, other, _, other_version) = self._path(old), self._path(new)
        return self._client.ask(
            self._diff, "GET", [self._kind, name, "diff"], old=version, new=f"{other}@{other_version}"
        )

    def yank(self, reference: str, reason: str | None = None) -> schemas.Version:
        return self._client.ask(schemas.Version, "POST", [*self._path(reference), "yank"], {"reason": reason})

    def restore(self, reference: str) -> schemas.Version:
        return self._client.ask(schemas.Version, "DELETE", [*self._path(reference), "yank"])

    def tag(self, reference: str, tag: str) -> schemas.Version:
        row = self._client.ask(schemas.Version, "GET", self._path(reference))
        return self._client.ask(schemas.Version, "PUT", [self._kind, row.name, "tags", tag], {"version": row.version})

    def untag(self, name: str, tag: str) -> None:
        self._client.send("DELETE", [self._kind, name, "tags", tag])

    @cached_property
    def _local_store(self) -> Reader | None:
        if not self._client._reads_directly:
            return None
        if self._kind == "templates":
            version_reads.publish_catalogue(self._client._store)
        return self._client._store

    def _path(self, reference: str) -> list[str]:
        name, _, version = reference.partition("@")
        if schemas.is_sha256(reference):
            found = self._client.ask(schemas.Version, "GET", [self._kind, "sha256", reference.removeprefix("sha256:")])
            name, version = found.name, str(found.version)
        return [self._kind, name, "versions", version or "latest"]


def _failure(response: "httpx2.Response") -> errors.ChatplateError:
    try:
        problem = schemas.Problem.model_validate_json(response.content)
    except ValidationError:
        return errors.UnavailableError(f"The registry's address answered {response.status_code}. Check CHATPLATE_URL.")
    return _ERRORS.get(problem.status, errors.ChatplateError)(problem.detail, code=problem.code)


def _local_transport(settings: Settings) -> "httpx2.BaseTransport":
    """Runs the API in this process, as an admin: whoever can open the store is one already."""
    import httpx2

    from chatplate.services.registry import Registry
    from chatplate.services.tokens import Caller
    from chatplate.web.api.app import local_api

    name = "user"
    with suppress(KeyError, OSError):  # a container's user may have no name
        name = getpass.getuser()
    return httpx2.WSGITransport(local_api(Registry(settings), Caller(name, "admin")))
