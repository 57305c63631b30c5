"""What the rows share: scratch stores, servers on loopback, a stand-in Hub, and a way to time each interface."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import httpx2
import psutil

from benchmarks import DATA, SMOL_CHAT, stores
from benchmarks.inputs import Inputs
from benchmarks.timing import NotInstalledError, Timing, digest_of, prepare_and_time, timed
from benchmarks.verdicts.checkpoints import strip
from chatplate.client import Client
from chatplate.hub.checkpoint import open_on_hub
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support.hub import StandInHub
from tests.support.servers import Service, free_port, wait_for

SMALL_STORE = 100
LOAD_SECONDS = 1


def program(name):
    """Beside this Python, or on the PATH."""
    if path := shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
        return path
    raise NotInstalledError(name)


class Server:
    def __init__(self, url, pid, token=None):
        self.url, self.token, self._process = url, token, psutil.Process(pid)
        self.http = httpx2.Client(base_url=url, timeout=120)
        self.client = Client(url, token)
        self._warm = set()

    def time(self, work):
        """The time is the caller's, and the memory the server's. It is warm: a first call of each kind is not timed."""
        if work.__code__ not in self._warm:
            self._warm.add(work.__code__)
            work()
        return timed(work, [child.pid for child in self._process.children(recursive=True)])[0]

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status()

    def post(self, path, **body):
        return self.http.post(path, json=body, headers={"Authorization": f"Bearer {self.token}"}).raise_for_status()

    @cached_property
    def _signed_in(self):
        """A browser's cookies, and the token that its forms carry."""
        browser = httpx2.Client(base_url=self.url, timeout=120, follow_redirects=True)

        def form_token():
            return {"csrf": re.search(r'name="csrf" value="(\w+)"', browser.get("/playground").text)[1]}

        browser.post("/sign-in", data=form_token() | {"token": self.token}).raise_for_status()
        return browser, form_token()

    def submit(self, path, **fields):
        browser, form_token = self._signed_in
        return browser.post(path, data=fields | form_token).raise_for_status()


class Bench(ExitStack):
    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__()
        (stripped := folder / "stripped").mkdir()
        self.real_model, self.stripped_model = (
            open_on_hub(SMOL_CHAT).fetch_tokenizer_and_config(),
            strip(SMOL_CHAT, stripped),
        )
        self.folder, self.inputs, self.hub = folder, Inputs(seed, folder), StandInHub()
        self.chooser = self.inputs.chooser("draws")
        self.callback(self.hub.close)
        self._services, self._apart = {}, None
        self.callback(self.end_side)
        # Children get none of this user's settings or tokens, and no Hub but the stand-in.
        environment = {name: value for name, value in os.environ.items() if not re.match("CHATPLATE_|HF_", name)}
        environment |= {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(folder / "hub"), "CHATPLATE_RATE_LIMIT": str(10**9)}
        environment |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "TELEMETRY", "PROGRESS_BARS")}
        self.enter_context(patch.dict(os.environ, environment | {"CHATPLATE_TEST_DATA": str(DATA)}, clear=True))

    def new_path(self):
        return self.folder / uuid4().hex

    def home(self, checkpoints=SMALL_STORE, purpose="reading"):
        """Of a store. Rows that write have one of their own."""
        home = self.folder / f"{purpose}-{checkpoints}" / "home"
        if not home.exists():
            store = Registry(Settings(home=home)).store
            stores.fill(store, checkpoints, self.inputs)
            store.engine.dispose()
        return home

    @contextmanager
    def serving(self, home, *options):
        service = Service(home.parent, *options)
        try:
            yield Server(service.url, service.process.pid, service.token)
        finally:
            service.press_ctrl_c()

    def service(self, checkpoints=SMALL_STORE, purpose="reading"):
        if (home := self.home(checkpoints, purpose)) not in self._services:
            self._services[home] = self.enter_context(self.serving(home, "--no-workers"))
        return self._services[home]

    def plain_server(self, factory, **environment):
        """An app of benchmarks/peers.py, served as `chatplate serve` serves its own."""
        if (key := (factory, *environment.values())) not in self._services:
            port = free_port()
            options = ["--interface=wsgi", "--factory", f"--port={port}", "--blocking-threads=4", "--log-level=error"]
            command = [sys.executable, "-m", "granian", *options, f"benchmarks.peers:{factory}"]
            process = self.enter_context(subprocess.Popen(command, env=os.environ | environment))
            self.callback(process.terminate)
            server = self._services[key] = Server(f"http://127.0.0.1:{port}", process.pid)

            def answers():
                with suppress(httpx2.TransportError):
                    return server.http.get("/")

            wait_for(answers)
        return self._services[key]

    def run(self, *command, statuses=(0,), read=None, **environment) -> Timing:
        """A whole command. GNU time reads its memory: a child of this process would inherit this one's peak."""
        peak, output = self.folder / "peak", self.folder / "output"
        command = [program("time"), "--format=%M", "--quiet", f"--output={peak}", *map(str, command)]
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        with output.open("wb") as file:
            timing, done = timed(lambda: subprocess.run(command, env=environment, stdout=file, stderr=subprocess.PIPE))
        if done.returncode not in statuses or b"Traceback" in done.stderr:
            raise RuntimeError(f"{command[4:10]} exited with {done.returncode}: {done.stderr.decode()[-2000:]}")
        digest = read and digest_of(read(output.read_text(encoding="utf-8")))
        return Timing(timing.seconds, int(peak.read_text()) * 1024, digest)

    def chatplate(self, *arguments, home=None, **options):
        """With no store, unless one is given."""
        home = home or self.folder / "no-store"
        return self.run(sys.executable, "-m", "chatplate", *arguments, CHATPLATE_HOME=home, **options)

    def script(self, function, *arguments, **options):
        """A function of benchmarks/peers.py, as a script that a user might have written."""
        return self.run(sys.executable, "-m", "benchmarks.peers", function.__name__, *arguments, **options)

    def apart(self, prepare, *arguments):
        """Times what `prepare` returns, in a process that has imported only what that side needs."""
        self._apart = self._apart or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._apart.submit(prepare_and_time, prepare, *arguments).result()

    def end_side(self):
        if self._apart:
            self._apart.shutdown()
        self._apart = None

    def load(self, server, path, connections):
        """The time for each answer under wrk. `path` is a Lua expression."""
        script = self.inputs.file(f"{stores.LUA_MODEL_ID}\nfunction request() return wrk.format('GET', {path}) end")
        command = [program("wrk"), "-t1", f"-c{connections}", f"-d{LOAD_SECONDS}s", "-s", script, server.url]
        outputs = []
        timing = server.time(lambda: outputs.append(subprocess.check_output(command, text=True)))
        assert not re.search("Non-2xx|Socket errors", outputs[-1]), outputs[-1]
        return replace(timing, seconds=1 / float(re.search(r"Requests/sec: +(\S+)", outputs[-1])[1]))

    @cached_property
    def repository(self):
        """An empty git repository."""
        subprocess.run([program("git"), "init", "--quiet", folder := self.new_path()], check=True)
        return folder
