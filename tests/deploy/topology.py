"""Runs the compose file's services as plain processes, with their commands, environments, order and health checks.

Each image is an environment with its Dockerfile's extras. With no containers to keep them apart, host names become
loopback, ports become free ones, and /data and /tmp become folders of each service's own.
"""

import os
import re
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil
import psycopg

from tests.deploy.files import read_image
from tests.deploy.installs import install
from tests.support import servers

STOP_SECONDS = 10  # after which Compose kills a container
STAND_INS = {"postgres": "pg_isready", "redis": "redis-server"}  # a program that comes with each, on this machine


class Topology(ExitStack):
    def __init__(self, services, wheel, folder):
        super().__init__()
        self.services, self._folder = services, folder
        self._processes, self._ports = {}, defaultdict(servers.free_port)
        self._programs = {
            name: servers.program(program, *Path("/usr/lib/postgresql").glob("*/bin")).parent
            for name, program in STAND_INS.items()
        }
        self._images = {
            name: read_image(one["build"]["dockerfile"]) for name, one in services.items() if "build" in one
        }
        for extras in {image.extras for image in self._images.values()}:
            programs = install(wheel, folder / "-".join(extras), extras)
            self._programs |= {name: programs for name, image in self._images.items() if image.extras == extras}
        for name in services:
            (folder / name).mkdir()
        # Not under the test's folder, whose path is too long for a socket.
        self._temporary = {name: self.enter_context(TemporaryDirectory()) for name in services}

    def up(self):
        """As `docker compose up --wait`."""
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            self._start(name)
        for name, service in self.services.items():
            self._await(name, "service_healthy" if "healthcheck" in service else "service_completed_successfully")

    def run(self, name, *arguments):
        """As `docker compose run`: what the service's image prints for other arguments."""
        self._start_dependencies(name)
        return subprocess.check_output([*self._images[name].entrypoint, *arguments], text=True, **self._place(name))

    def stop(self, name):
        """The exit status. Whatever else ran in the container ends with it."""
        process = self._processes[name]
        if process.poll() is None:
            family = [main := psutil.Process(process.pid), *main.children(recursive=True)]
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        return process.wait()

    def url(self, name, port):
        return f"http://127.0.0.1:{self._ports[name, str(port)]}"

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _start(self, name):
        if name in self._processes:
            return
        self._start_dependencies(name)
        if name == "postgres":
            self._processes[name] = self._start_postgres(**self.services[name]["environment"])
            return
        command = [*(self._images[name].entrypoint if name in self._images else []), *self.services[name]["command"]]
        with (self._folder / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                self._local(name, command), stdout=log, stderr=log, **self._place(name)
            )
        self.callback(lambda: print(f"{name} ended with {self.stop(name)}:\n{self.log(name)}"))

    def _start_dependencies(self, name):
        for other, need in self.services[name].get("depends_on", {}).items():
            self._start(other)
            self._await(other, need["condition"])

    def _start_postgres(self, **variables):
        """What the image does with its variables."""
        url = self.enter_context(servers.postgres())
        self._ports["postgres", "5432"] = urlsplit(url).port
        with psycopg.connect(url, autocommit=True) as server:
            server.execute("CREATE ROLE {POSTGRES_USER} LOGIN PASSWORD '{POSTGRES_PASSWORD}'".format(**variables))
            server.execute("CREATE DATABASE {POSTGRES_DB} OWNER {POSTGRES_USER}".format(**variables))
            Path(server.execute("SHOW hba_file").fetchone()[0]).write_text("host all all all scram-sha-256\n")
            server.execute("SELECT pg_reload_conf()")

    def _await(self, name, condition):
        process = self._processes[name]

        def is_healthy():
            time.sleep(0.3)  # each check is a process, which takes the CPU from those that are starting
            assert not process or process.poll() is None, f"{name} has ended"
            _, *check = self.services[name]["healthcheck"]["test"]
            return subprocess.run(self._local(name, check), capture_output=True, **self._place(name)).returncode == 0

        if condition == "service_completed_successfully":
            assert process.wait() == 0, f"{name} has failed"
        else:
            servers.wait_for(is_healthy)

    def _local(self, name, words):
        """A service's own addresses, as they are here."""
        words = [word.replace("0.0.0.0", "127.0.0.1") for word in words]
        return [re.sub(r"\b\d{4}\b", lambda port: str(self._ports[name, port[0]]), word) for word in words]

    def _place(self, name):
        folder = self._folder / name
        variables = {
            "PATH": f"{self._programs[name]}:{os.defpath}",
            "TMPDIR": self._temporary[name],
            "OMP_NUM_THREADS": "1",
        }
        variables |= self._images[name].environment if name in self._images else {}
        for variable, value in (variables | self.services[name]["environment"]).items():
            value = re.sub(r"@(\w+):(\d+)", lambda host: f"@127.0.0.1:{self._ports[host.groups()]}", value)
            variables[variable] = re.sub(r"^/data\b", str(folder), value).replace("0.0.0.0", "127.0.0.1")
        return {"env": variables, "cwd": folder}
