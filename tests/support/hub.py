"""A stand-in for the Hugging Face Hub, which the real huggingface_hub client talks to on loopback."""

import base64
import hashlib
import json
import socket
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from uuid import uuid4

from flask import Flask, Response, abort, request, send_file
from werkzeug.serving import WSGIRequestHandler, make_server

BOT_TOKEN = "hf_stand_in_secret"
DROP_REPLY = "drop the reply"


@dataclass
class PullRequest:
    num: int
    title: str
    description: str = ""
    status: str = "open"
    author: str = "bot"
    parent: str | None = None
    changed: dict[str, bytes] = field(default_factory=dict)


@dataclass
class Repo:
    id: str
    private: bool = False
    gated: bool = False
    discussions_disabled: bool = False
    commits: dict[str, dict[str, bytes | Path]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    pull_requests: list[PullRequest] = field(default_factory=list)

    @property
    def head(self):
        return self.refs["main"]

    def commit(self, files, ref="main", parent=None):
        sha = hashlib.sha1(uuid4().bytes).hexdigest()
        self.commits[sha] = {**self.commits.get(parent or self.refs.get("main"), {}), **files}
        self.refs[ref] = sha
        return sha

    def open_pull_request(self, title, changed=None, **fields):
        pull_request = PullRequest(len(self.pull_requests) + 1, title, changed=changed or {}, **fields)
        self.commit(pull_request.changed, f"refs/pr/{pull_request.num}", pull_request.parent)
        self.pull_requests.append(pull_request)
        return pull_request


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


def refuse(status, code=None, message="Refused"):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    abort(Response(json.dumps({"error": message}), status, headers, mimetype="application/json"))


@cache
def blob_id(content):
    data = content.read_bytes() if isinstance(content, Path) else content
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class StandInHub:
    def __init__(self):
        self.repos = {}
        self.requests = []
        # By route name: what to do to the next requests, each a status or DROP_REPLY.
        self.faults = {}
        self._lock = threading.Lock()
        app = Flask(__name__)
        app.before_request(self._before)
        api = "/api/models/<owner>/<name>"
        app.get(api)(self.info)
        app.get(f"{api}/revision/<path:revision>")(self.info)
        app.get(f"{api}/tree/<path:revision>")(self.tree)
        app.get(f"{api}/discussions")(self.discussions)
        app.post(f"{api}/preupload/<path:revision>")(self.preupload)
        app.post(f"{api}/commit/<path:revision>")(self.commit)
        app.get("/<owner>/<name>/resolve/<path:location>")(self.resolve)
        self._server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=QuietHandler)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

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

    def writes(self):
        return [path for method, path in self.requests if method not in ("GET", "HEAD")]

    def _before(self):
        self.requests.append((request.method, request.path))
        planned = self.faults.get(request.endpoint)
        if planned and planned[0] != DROP_REPLY:
            refuse(planned.pop(0))

    def _repo(self, owner, name):
        repo = self.repos.get(f"{owner}/{name}".lower())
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
        return {"id": repo.id, "sha": sha, "private": repo.private, "gated": gated, "siblings": siblings}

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
        listed = [
            {
                "num": item.num,
                "title": item.title,
                "status": item.status,
                "isPullRequest": True,
                "createdAt": "2026-01-01T00:00:00.000Z",
                "author": {"name": item.author},
                "repo": {"name": repo.id, "type": "model"},
            }
            for item in repo.pull_requests[start : start + 2]
        ]
        return {"count": len(repo.pull_requests), "start": start, "discussions": listed}

    def _writable(self, owner, name):
        repo = self._repo(owner, name)
        if not self._signed_in() or request.args.get("create_pr") != "1":
            refuse(403, message="Only pull requests, and only with a token")
        return repo

    def preupload(self, owner, name, revision):
        self._writable(owner, name)
        answer = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": file["path"], **answer} for file in request.get_json()["files"]]}

    def commit(self, owner, name, revision):
        repo = self._writable(owner, name)
        header, *files = (json.loads(line)["value"] for line in request.get_data().splitlines())
        with self._lock:
            pull_request = repo.open_pull_request(
                header["summary"],
                {file["path"]: base64.b64decode(file["content"]) for file in files},
                description=header["description"],
                parent=header.get("parentCommit"),
            )
        if self.faults.get("commit") and self.faults["commit"].pop(0) == DROP_REPLY:
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        sha = repo.refs[f"refs/pr/{pull_request.num}"]
        return {
            "commitUrl": f"{self.url}/{repo.id}/commit/{sha}",
            "commitOid": sha,
            "pullRequestUrl": f"{self.url}/{repo.id}/discussions/{pull_request.num}",
        }
