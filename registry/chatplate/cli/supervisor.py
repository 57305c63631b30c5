"""Runs the web app and the workers as child processes, which start and stop together."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Self

import psutil

from chatplate.errors import InvalidInputError, UnavailableError

POLL_SECONDS = 0.1
GRACE_SECONDS = 5  # a job that is cut short runs again, so nothing is worth a longer wait
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def free_address(host: str, port: int) -> str:
    """Returns the host's IP address if the port is free. granian would share one that is in use."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise InvalidInputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
    return str(address[0])


class Supervisor:
    def __init__(self, commands: Mapping[str, Sequence[str]], environments: Mapping[str, Mapping[str, str]]) -> None:
        """Each command is a Python module and its arguments."""
        self._commands, self._environments = commands, environments
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, signal.default_int_handler)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", "-m", "chatplate.cli.watchdog"],
            stdin=subprocess.PIPE,
            env=self._environments["web app"],
            start_new_session=True,
        )
        for name in self._commands:
            self._start(name)
        return self

    def _start(self, name: str) -> None:
        command = [sys.executable, "-P", "-m", *self._commands[name]]
        self._children[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=self._environments[name])
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            os.write(self._watchdog.stdin.fileno(), b"%d\n" % self._children[name].pid)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        self._note_descendants()
        for child in self._children.values():
            child.terminate()
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(child.poll() is None for child in self._children.values()):
            time.sleep(POLL_SECONDS)
        self._note_descendants()
        for process in self._descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for child in self._children.values():
            child.wait()
        self._watchdog.communicate()
        return kind is KeyboardInterrupt

    def wait_until_ready(self, address: str, port: int) -> None:
        while True:
            self._pause(POLL_SECONDS)
            connection = http.client.HTTPConnection(address, port, timeout=5)
            with suppress(OSError, http.client.HTTPException), closing(connection):
                connection.request("GET", "/readyz")
                if connection.getresponse().status == http.client.OK:
                    return

    def watch(self) -> None:
        while True:
            self._pause(1)

    def _pause(self, seconds: float) -> None:
        self._note_descendants()
        time.sleep(seconds)
        for name, child in self._children.items():
            if child.poll() == -signal.SIGKILL and name != "web app":  # whose own children would keep the port
                print(f"The {name} was killed, and starts again.", file=sys.stderr)
                self._start(name)
            elif child.returncode is not None:
                raise UnavailableError(f"The {name} ended with status {child.returncode}. Its log is above.")

    def _note_descendants(self) -> None:
        # Kept as they appear: once a child has died, its own children can no longer be found.
        alive = {process for process in self._descendants if process.is_running()}
        self._descendants = alive | set(psutil.Process().children(recursive=True))
