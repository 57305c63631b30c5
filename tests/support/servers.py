"""Real PostgreSQL, Redis and Chatplate processes, each on a free loopback port."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest

from chatplate.services import tokens
from chatplate.services.registry import Registry
from chatplate.settings import Settings


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_port():
    """One below the ephemeral range, so that no outgoing connection can take it before its server starts."""
    return next(filter(is_free, random.SystemRandom().sample(range(12000, 32768), 100)))


def wait_for(condition, seconds=1200):
    """The limit only ends a hang. A real model's job takes minutes on a slow core that other tests share."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def program(name, *folders):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    return Path(path) if path else pytest.skip(f"{name} is not installed")


@contextmanager
def postgres():
    tools = program("initdb", *Path("/usr/lib/postgresql").glob("*/bin")).parent
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(tool, *arguments):
            command = [tools / tool, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-p {port} -k {folder} -h 127.0.0.1 -c fsync=off")
        try:
            yield f"postgresql://postgres@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@contextmanager
def redis(port=None):
    port = port or free_port()
    command = [program("redis-server"), "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert any("Ready to accept" in line for line in server.stdout)
        try:
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.kill()


class Service:
    """`chatplate serve`, started as a user would."""

    def __init__(self, folder, *arguments, **environment):
        folder.mkdir(exist_ok=True)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / f"{port}.log"
        environment = {**os.environ, "CHATPLATE_HOME": str(folder / "home"), **environment}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "chatplate", "serve", f"--port={port}", *arguments],
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(lambda: "Ctrl-C" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        settings = Settings(home=environment["CHATPLATE_HOME"], database_url=environment.get("CHATPLATE_DATABASE_URL"))
        self.registry = Registry(settings)
        with self.registry.store.write() as session:
            is_first = not tokens.has_had_admin(session)
            self.token = tokens.create(session, "first admin", "admin", "test")[1] if is_first else None
        self.api = httpx2.Client(base_url=f"{self.url}/api/v1", timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close()
        self.registry.store.engine.dispose()
        if self.process.poll() is None:
            self.press_ctrl_c()
        print(self.log())

    def log(self):
        return self._log.read_text()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def post(self, path, **body):
        return self.api.post(path, json=body, headers={"Authorization": f"Bearer {self.token}"})

    def wait_for_job(self, job_id, states=("done", "failed")):
        def reached():
            job = self.api.get(f"/verifications/{job_id}").json()
            return job if job["state"] in states else None

        return wait_for(reached)
