"""What the rows share: scratch stores, servers on loopback, a stand-in Hub, and a way to time each interface."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from uuid import uuid4

import httpx2
import psutil

from benchmarks import SMOL_CHAT, peers, stores
from benchmarks.inputs import Inputs
from benchmarks.timing import Timing, digest_of, prepare_and_time, timed
from chatplate.hub.checkpoint import open_on_hub
from chatplate.services.registry import Registry
from chatplate.settings import Settings
from tests.support.hub import StandInHub
from tests.support.servers import Service, free_port, wait_for


class Server(NamedTuple):
    url: str
    pid: int

    def load(self, script, connections=1):
        """The time for each answer under a second of wrk with this Lua script, and the server's peak memory."""
        command = ["wrk", "-t1", f"-c{connections}", "-d1s", "-s", script, self.url]
        pids = [child.pid for child in psutil.Process(self.pid).children(recursive=True)]
        timing, output = timed(lambda: subprocess.check_output(command, text=True), pids)
        assert not re.search("Non-2xx|Socket errors", output), output
        return replace(timing, seconds=1 / float(re.search(r"Requests/sec: +(\S+)", output)[1]))


class Bench(ExitStack):
    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__()
        self.real_model = open_on_hub(SMOL_CHAT).fetch_tokenizer_and_config()
        self.folder, self.inputs, self.hub = folder, Inputs(seed, folder), StandInHub()
        self.chooser = self.inputs.chooser("draws")
        self.callback(self.hub.close)
        self._servers, self._processes = {}, {}
        # Children get none of this user's settings or tokens, and no Hub but the stand-in.
        environment = {name: value for name, value in os.environ.items() if not re.match("CHATPLATE_|HF_", name)}
        environment |= {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(folder / "hub"), "CHATPLATE_RATE_LIMIT": str(10**9)}
        environment |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "TELEMETRY", "PROGRESS_BARS")}
        self.enter_context(patch.dict(os.environ, environment, clear=True))

    def new_path(self):
        return self.folder / uuid4().hex

    def home(self, checkpoints, name="shared"):
        """The CHATPLATE_HOME of a store with so many verified checkpoints."""
        home = self.folder / f"{name}-{checkpoints}" / "home"
        if not home.exists():
            store = Registry(Settings(home=home)).store
            stores.fill(store, checkpoints)
            store.engine.dispose()
        return home

    def service(self, checkpoints):
        """`chatplate serve` on that store."""
        if checkpoints not in self._servers:
            service = Service(self.home(checkpoints).parent, "--no-workers")
            self.callback(service.press_ctrl_c)
            self._servers[checkpoints] = Server(service.url, service.process.pid)
        return self._servers[checkpoints]

    def peer_server(self, factory, **environment):
        """An app of benchmarks/peers.py on granian, which also serves Chatplate."""
        if (key := (factory, *environment.values())) not in self._servers:
            port = free_port()
            options = ["--interface=wsgi", "--factory", f"--port={port}", "--blocking-threads=4", "--log-level=error"]
            command = [sys.executable, "-m", "granian", *options, f"benchmarks.peers:{factory.__name__}"]
            process = self.enter_context(subprocess.Popen(command, env=_with(environment)))
            self.callback(process.terminate)
            server = self._servers[key] = Server(f"http://127.0.0.1:{port}", process.pid)

            def answers():
                with suppress(httpx2.TransportError):
                    return httpx2.get(server.url)

            wait_for(answers)
        return self._servers[key]

    def run(self, *command, statuses=(0,), read=None, **environment) -> Timing:
        """Times a whole command. `read` takes from its output the texts that the other side must give too."""
        peak, output = self.folder / "peak", self.folder / "output"
        # GNU time reads the memory, since a child of this process would inherit this one's peak.
        command = ["time", "--format=%M", "--quiet", f"--output={peak}", *map(str, command)]
        with output.open("wb") as file:
            streams = {"stdout": file, "stderr": subprocess.PIPE}
            timing, done = timed(lambda: subprocess.run(command, env=_with(environment), **streams))
        if done.returncode not in statuses or b"Traceback" in done.stderr:
            raise RuntimeError(f"{command[4:10]} exited with {done.returncode}: {done.stderr.decode()[-2000:]}")
        digest = read and digest_of(read(output.read_text(encoding="utf-8")))
        return Timing(timing.seconds, int(peak.read_text()) * 1024, digest)

    def chatplate(self, *arguments, home=None, **options):
        home = home or self.folder / "no-store"
        return self.run(sys.executable, "-m", "chatplate", *arguments, CHATPLATE_HOME=home, **options)

    def script(self, function, *arguments, **options):
        """Times a function of benchmarks/peers.py as a script of its own."""
        return self.run(sys.executable, "-P", peers.__file__, function.__name__, *arguments, **options)

    def in_python(self, prepare, *arguments):
        """Times the work that `prepare` returns, in a warm process that has imported only what that side needs."""
        if (side := prepare.__module__) not in self._processes:
            self._processes[side] = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        return self._processes[side].submit(prepare_and_time, prepare, *arguments).result()


def _with(environment):
    return os.environ | {name: str(value) for name, value in environment.items()}
