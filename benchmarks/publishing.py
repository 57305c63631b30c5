"""The rows for publishing and comparing templates and tool sets. git is the peer, though it checks nothing."""

import json
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from benchmarks.bench import program
from benchmarks.inputs import unseen
from benchmarks.timing import Row


@dataclass(frozen=True)
class Kind:
    name: str
    key: str  # of its content in a request
    suffix: str
    unit: str
    sizes: tuple[int, ...]

    def content(self, bench, size, **options):
        make = bench.inputs.template if self.name == "templates" else bench.inputs.tools
        return make(size, **options)

    def new(self, content):
        """What no store has yet."""
        if self.name == "templates":
            return unseen(content)
        return [content[0] | {"description": uuid4().hex}, *content[1:]]

    def text(self, content):
        return content if self.name == "templates" else json.dumps(content, indent=2)

    def file(self, bench, content):
        return bench.inputs.file(self.text(content), self.suffix)


KINDS = [
    Kind("templates", "source", ".jinja", "lines", (10, 100, 1000)),
    Kind("tools", "tools", ".json", "tools", (1, 50, 500)),
]


def push_by_command(kind, bench, size):
    file = kind.file(bench, kind.new(kind.content(bench, size)))
    return bench.chatplate(kind.name, "push", "pushed", file, home=bench.home(purpose="writing"))


def commit(kind, bench, size):
    kind.file(bench, kind.new(kind.content(bench, size))).replace(bench.repository / kind.name)
    git = f"{program('git')} -C {bench.repository} -c user.name=benchmark -c user.email=benchmark@example.com"
    return bench.run("sh", "-c", f"{git} add . && {git} commit --no-gpg-sign --message=Changed")


def push_by_rest(kind, bench, size):
    server, content = bench.service(purpose="writing"), kind.content(bench, size)
    return server.time(lambda: server.post(f"/api/v1/{kind.name}/pushed/versions", **{kind.key: kind.new(content)}))


def push_by_client(kind, bench, size):
    server, content = bench.service(purpose="writing"), kind.content(bench, size)
    return server.time(lambda: getattr(server.client, kind.name).push("pushed", kind.new(content)))


def push_by_page(kind, bench, size):
    server, content = bench.service(purpose="writing"), kind.content(bench, size)
    return server.time(
        lambda: server.submit(f"/publish/{kind.name}", name="pushed", source=kind.text(kind.new(content)))
    )


def two_versions(kind, bench, size):
    server, name = bench.service(purpose="writing"), f"compared-{size}"
    collection = getattr(server.client, kind.name)
    if name not in (row.name for row in collection.latest(name)):
        for edited in (False, True):
            collection.push(name, kind.content(bench, size, edited=edited))
    return server, name


def diff_by_command(kind, bench, size):
    _, name = two_versions(kind, bench, size)
    return bench.chatplate(kind.name, "diff", f"{name}@1", home=bench.home(purpose="writing"))


def diff_by_git(kind, bench, size):
    files = [kind.file(bench, kind.content(bench, size, edited=edited)) for edited in (False, True)]
    return bench.run(program("git"), "diff", "--no-index", *files, statuses=(1,))


def diff_by_rest(kind, bench, size):
    server, name = two_versions(kind, bench, size)
    return server.time(lambda: server.get(f"/api/v1/{kind.name}/{name}/diff", old=1))


def diff_by_client(kind, bench, size):
    server, name = two_versions(kind, bench, size)
    return server.time(lambda: getattr(server.client, kind.name).diff(f"{name}@1", name))


def page(path, kind, bench, size):
    server, name = two_versions(kind, bench, size)
    return server.time(lambda: server.get(f"/{kind.name}/{name}{path}"))


def rows():
    for kind in KINDS:
        for action, interface, ours, *peer in (
            ("push", "command", push_by_command, "git commit", partial(commit, kind)),
            ("push", "REST", push_by_rest),
            ("push", "client", push_by_client),
            ("push", "page", push_by_page),
            ("diff", "command", diff_by_command, "git diff", partial(diff_by_git, kind)),
            ("diff", "REST", diff_by_rest),
            ("diff", "client", diff_by_client),
            ("diff", "page", partial(page, "/compare")),
            ("show", "page", partial(page, "")),
        ):
            yield Row(f"{kind.name} {action}", interface, kind.unit, kind.sizes, partial(ours, kind), *peer)
