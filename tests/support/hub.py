"""A stand-in for the Hugging Face Hub, which the real huggingface_hub client talks to on loopback."""

import base64
import hashlib
import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from pathlib import Path
from urllib.parse import urlencode
from uuid import uuid4

from flask import Flask, Response, abort, g, jsonify, redirect, request, send_file
from werkzeug.serving import WSGIRequestHandler, make_server

BOT_TOKEN = "hf_stand_in_secret"
DROP_REPLY = "drop the reply"  # after doing what was asked
HANG = "hang"  # and then do it
EGRESS_LIMIT = 402
CREATED = "2026-01-01T00:00:00.000Z"


@dataclass
class PullRequest:
    num: int
    title: str
    description: str = ""
    status: str = "open"
    author: str = "bot"
    parent: str | None = None
    changed: dict[str, bytes | None] = field(default_factory=dict)
    events: list[dict] = field(default_factory=list)
    deleted: bool = False

    def set_status(self, status, author="owner"):
        self.status = status
        return self.add_event("status-change", author, status=status)

    def add_event(self, kind, author, **data):
        created = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        event = {"id": uuid4().hex, "type": kind, "createdAt": created, "author": {"name": author}, "data": data}
        self.events.append(event)
        return event

    def comment(self, text, author="owner"):
        return self.add_event("comment", author, latest={"raw": text}, edited=False, hidden=False)

    @property
    def comments(self):
        return [event["data"]["latest"]["raw"] for event in self.events if event["type"] == "comment"]


@dataclass
class Repo:
    id: str
    private: bool = False
    gated: bool = False
    downloads: int = 0
    discussions_disabled: bool = False
    card_data: dict = field(default_factory=dict)
    commits: dict[str, dict[str, bytes | Path]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    pull_requests: list[PullRequest] = field(default_factory=list)

    @property
    def head(self):
        return self.refs["main"]

    def commit(self, files, ref="main", parent=None):
        sha = hashlib.sha1(uuid4().bytes).hexdigest()
        merged = {**self.commits.get(parent or self.refs.get("main"), {}), **files}
        self.commits[sha] = {path: content for path, content in merged.items() if content is not None}
        self.refs[ref] = sha
        return sha

    def open_pull_request(self, title, changed=None, **fields):
        pull_request = PullRequest(len(self.pull_requests) + 1, title, changed=changed or {}, **fields)
        self.commit(pull_request.changed, f"refs/pr/{pull_request.num}", pull_request.parent)
        pull_request.comment(pull_request.description, pull_request.author)
        self.pull_requests.append(pull_request)
        return pull_request

    def merge(self, pull_request):
        self.commit(pull_request.changed)
        pull_request.status = "merged"

    def listed(self):
        """Like the Hub's own listing, it shows a template only where that is in tokenizer_config.json."""
        files, config = self.commits[self.head], {}
        with suppress(KeyError, ValueError):
            config["tokenizer_config"] = json.loads(read(files["tokenizer_config.json"]))
        facts = {"id": self.id, "sha": self.head, "downloads": self.downloads, "private": self.private}
        siblings = [{"rfilename": path} for path in files]
        return facts | {"gated": self.gated and "manual", "config": config, "siblings": siblings}


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


def refuse(status, code=None, message="Refused"):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    abort(Response(json.dumps({"error": message}), status, headers, mimetype="application/json"))


def read(content):
    return content.read_bytes() if isinstance(content, Path) else content


@cache
def blob_id(content):
    data = read(content)
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class StandInHub:
    def __init__(self):
        self.repos = {}
        self.redirects = {}  # from a renamed repository's old id, in lower case
        self.egress_spent = False  # then every download is refused
        self.requests = []
        # By route name: what to do to the next requests, each a status, DROP_REPLY or HANG.
        self.faults = {}
        self.chaos = lambda route: None  # chooses one of those for a request with no planned fault
        self.hang_seconds = 3
        self.page_size = 1000
        self.rate_limit = None  # requests to the API, and the seconds of their window
        self.refusals = 0  # for passing it
        self.signed_paths = set()  # those that were asked for with the bot's token
        self._window = (0, 0)
        self._lock = threading.Lock()
        app = Flask(__name__)
        app.before_request(self._before)
        app.after_request(self._after)
        app.get("/api/models")(self.listing)
        api = "/api/models/<owner>/<name>"
        app.get(api)(self.info)
        app.get(f"{api}/revision/<path:revision>")(self.info)
        app.get(f"{api}/tree/<path:revision>")(self.tree)
        app.get(f"{api}/discussions")(self.discussions)
        app.get(f"{api}/discussions/<int:number>")(self.details)
        app.post(f"{api}/discussions/<int:number>/comment")(self.comment)
        app.post(f"{api}/discussions/<int:number>/comment/<event_id>/edit")(self.edit)
        app.post(f"{api}/discussions/<int:number>/status")(self.status)
        app.post(f"{api}/preupload/<path:revision>")(self.preupload)
        app.post(f"{api}/commit/<path:revision>")(self.commit)
        app.get("/<owner>/<name>/resolve/<path:location>")(self.resolve)
        app.get("/api/datasets/<owner>/<name>")(self.dataset_info)
        app.get("/api/datasets/<owner>/<name>/revision/<path:revision>")(self.dataset_info)
        app.get("/datasets/<owner>/<name>/resolve/<path:location>")(self.resolve)
        self._server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=QuietHandler)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()

    def add(self, files, name=None, **fields):
        """Serves a folder, or a dict of paths and bytes, as a new repository."""
        if isinstance(files, Path):
            files = {path.name: path.resolve() for path in files.iterdir()}
        repo = Repo(name or f"owner/Model-{uuid4().hex[:8]}", **fields)
        repo.commit(files)
        self.repos[repo.id.lower()] = repo
        return repo

    def rename(self, repo, name):
        self.repos[name.lower()] = self.repos.pop(repo.id.lower())
        self.redirects[repo.id.lower()], repo.id = repo, name

    def delete(self, repo):
        del self.repos[repo.id.lower()]

    def writes(self):
        return [path for method, path in self.requests if method not in ("GET", "HEAD")]

    def _before(self):
        self.requests.append((request.method, request.path))
        request.get_data()  # so that a request that hangs is whole, though its sender gives up
        planned = self.faults.get(request.endpoint)
        g.fault = planned.pop(0) if planned else self.chaos(request.endpoint)
        if self._signed_in():
            self.signed_paths.add(request.path)
        if self.rate_limit and request.path.startswith("/api/"):
            self._count_request()
        if g.fault == HANG:
            time.sleep(self.hang_seconds)
        elif g.fault == EGRESS_LIMIT or (self.egress_spent and request.endpoint == "resolve"):
            refuse(402, "EgressLimitReached", "You have downloaded more than your allowance over the last 30 days")
        elif isinstance(g.fault, int):
            refuse(g.fault)

    def _count_request(self):
        (quota, seconds), now = self.rate_limit, time.monotonic()
        ends, used = self._window if now < self._window[0] else (now + seconds, 0)
        self._window = ends, used + 1
        g.limits = {
            "RateLimit": f'"api";r={max(quota - used - 1, 0)};t={int(ends - now)}',
            "RateLimit-Policy": f'"fixed window";"api";q={quota};w={seconds}',
        }
        if used >= quota:
            self.refusals += 1
            refuse(429)

    def _after(self, response):
        response.headers.update(g.get("limits", {}))
        if g.fault == DROP_REPLY:
            with suppress(OSError):
                request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response

    def entries(self, start):
        """The listing from this place on, the most downloaded first."""
        author, words = request.args.get("author"), request.args.get("search", "").lower()
        repos = [repo for key, repo in self.repos.items() if words in key and author in (None, repo.id.split("/")[0])]
        visible = (repo for repo in repos if self._signed_in() or not repo.private)
        return map(Repo.listed, sorted(visible, key=lambda repo: -repo.downloads)[start:])

    def listing(self):
        if request.args.get("sort") != "downloads" or not request.args.get("cursor", "0").isdecimal():
            refuse(400)
        start, size = int(request.args.get("cursor", 0)), min(int(request.args["limit"]), self.page_size)
        page = list(islice(self.entries(start), size + 1))
        response = jsonify(page[:size])
        if len(page) > size:
            query = urlencode(request.args.to_dict(flat=False) | {"cursor": start + size}, doseq=True)
            response.headers["Link"] = f'<{request.base_url}?{query}>; rel="next"'
        return response

    def _repo(self, owner, name):
        repo = self.repos.get(f"{owner}/{name}".lower())
        if repo is None and (moved := self.redirects.get(f"{owner}/{name}".lower())):
            abort(redirect(request.full_path.replace(f"/{owner}/{name}", f"/{moved.id}", 1).rstrip("?"), 307))
        if repo is None or (repo.private and not self._signed_in()):
            refuse(401, "RepoNotFound")
        return repo

    @staticmethod
    def _signed_in():
        return request.headers.get("Authorization") == f"Bearer {BOT_TOKEN}"

    @staticmethod
    def _sha(repo, revision):
        return revision if revision in repo.commits else repo.refs.get(revision) or refuse(404, "RevisionNotFound")

    @staticmethod
    def _split(location):
        parts = location.split("/")
        length = 3 if parts[0] == "refs" else 1
        return "/".join(parts[:length]), "/".join(parts[length:])

    def info(self, owner, name, revision="main"):
        repo = self._repo(owner, name)
        sha = self._sha(repo, revision)
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        gated = "manual" if repo.gated else False
        return {"id": repo.id, "sha": sha, "private": repo.private, "gated": gated, "siblings": siblings} | {
            "downloads": repo.downloads
        }

    def dataset_info(self, owner, name, revision="main"):
        return self.info(owner, name, revision) | {"cardData": self._repo(owner, name).card_data}

    def tree(self, owner, name, revision):
        repo, (revision, folder) = self._repo(owner, name), self._split(revision)
        files = repo.commits[self._sha(repo, revision)]
        entries = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files if path.startswith(folder)]
        return entries or refuse(404, "EntryNotFound")

    def resolve(self, owner, name, location):
        repo, (revision, path) = self._repo(owner, name), self._split(location)
        if repo.gated and not self._signed_in():
            refuse(403, "GatedRepo")
        sha = self._sha(repo, revision)
        content = repo.commits[sha].get(path)
        if content is None:
            refuse(404, "EntryNotFound")
        response = send_file(content, etag=False) if isinstance(content, Path) else Response(content)
        response.headers.update({"X-Repo-Commit": sha, "ETag": f'"{blob_id(content)}"'})
        return response

    def discussions(self, owner, name):
        repo = self._repo(owner, name)
        if repo.discussions_disabled:
            refuse(403, message="Discussions are disabled for this repo")
        start = 2 * request.args.get("p", 0, type=int)  # small pages, so that tests cross them
        kept = [item for item in repo.pull_requests if not item.deleted]
        listed = [self._summary(repo, item) for item in kept[start : start + 2]]
        return {"count": len(kept), "start": start, "discussions": listed}

    @staticmethod
    def _summary(repo, item):
        facts = {"num": item.num, "title": item.title, "status": item.status, "isPullRequest": True}
        return facts | {
            "createdAt": CREATED,
            "author": {"name": item.author},
            "repo": {"name": repo.id, "type": "model"},
        }

    def details(self, owner, name, number):
        repo = self._repo(owner, name)
        item = self._pull_request(repo, number)
        more = {"events": item.events, "changes": {"base": "refs/heads/main"}, "filesWithConflicts": []}
        return self._summary(repo, item) | more

    @staticmethod
    def _pull_request(repo, number):
        found = (item for item in repo.pull_requests if item.num == number and not item.deleted)
        return next(found, None) or refuse(404, message="No discussion found")

    def _own_pull_request(self, owner, name, number):
        item = self._pull_request(self._repo(owner, name), number)
        if not self._signed_in() or item.author != "bot" or item.status != "open":
            refuse(403, message="Only your own open pull request")
        return item

    def comment(self, owner, name, number):
        return {"newMessage": self._own_pull_request(owner, name, number).comment(request.get_json()["comment"], "bot")}

    def status(self, owner, name, number):
        item, body = self._own_pull_request(owner, name, number), request.get_json()
        if "comment" in body:
            item.comment(body["comment"], "bot")
        return {"newStatus": item.set_status(body["status"], "bot")}

    def edit(self, owner, name, number, event_id):
        [event] = [one for one in self._own_pull_request(owner, name, number).events if one["id"] == event_id]
        event["data"] |= {"latest": {"raw": request.get_json()["content"]}, "edited": True}
        return {"updatedComment": event}

    def _writable(self, owner, name, revision):
        """The repository, and the pull request if one is being updated."""
        repo = self._repo(owner, name)
        if revision.startswith("refs/pr/"):
            return repo, self._own_pull_request(owner, name, int(revision.removeprefix("refs/pr/")))
        if not self._signed_in() or request.args.get("create_pr") != "1":
            refuse(403, message="Only pull requests, and only with a token")
        return repo, None

    def preupload(self, owner, name, revision):
        self._writable(owner, name, revision)
        answer = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": file["path"], **answer} for file in request.get_json()["files"]]}

    def commit(self, owner, name, revision):
        repo, item = self._writable(owner, name, revision)
        header, *files = (json.loads(line)["value"] for line in request.get_data().splitlines())
        changed = {file["path"]: base64.b64decode(file["content"]) if "content" in file else None for file in files}
        parent, opened = header.get("parentCommit"), {}
        with self._lock:
            if item is None:
                item = repo.open_pull_request(
                    header["summary"], changed, description=header["description"], parent=parent
                )
                opened = {"pullRequestUrl": f"{self.url}/{repo.id}/discussions/{item.num}"}
            elif parent not in (None, repo.refs[revision]):
                refuse(412)
            else:
                repo.commit(changed, revision, repo.refs[revision])
                item.changed |= changed
        sha = repo.refs[f"refs/pr/{item.num}"]
        item.add_event("commit", "bot", subject=header["summary"], oid=sha)
        return {"commitUrl": f"{self.url}/{repo.id}/commit/{sha}", "commitOid": sha, **opened}
