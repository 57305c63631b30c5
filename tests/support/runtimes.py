"""Real Ollama and llama.cpp servers, each on a free loopback port."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx2

from tests.support.servers import free_port, program, wait_for


@contextmanager
def _serving(command, folder, port, health, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **quiet) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False) as client,
    ):

        def is_ready():
            assert server.poll() is None, "the server has exited"
            with suppress(httpx2.TransportError):
                return client.get(health).is_success

        try:
            wait_for(is_ready)
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def llama_server(line, folder):
    """Runs a shell's line that starts llama-server."""
    program("llama-server")
    port = free_port()
    with _serving(
        ["sh", "-c", line], folder, port, "/health", LLAMA_ARG_PORT=str(port), LLAMA_ARG_THREADS="1"
    ) as client:
        yield client


class Ollama:
    def __init__(self, client, folder):
        self._client, self._folder = client, folder

    def create(self, modelfile):
        (self._folder / "Modelfile").write_text(modelfile, encoding="utf-8")
        environment = {"OLLAMA_HOST": str(self._client.base_url), "HOME": str(self._folder)}
        command = [program("ollama"), "create", "model"]
        subprocess.run(command, cwd=self._folder, env=environment, check=True, capture_output=True)

    def prompt(self, messages):
        body = {"model": "model", "messages": messages, "stream": False, "_debug_render_only": True}
        answer = self._client.post("/api/chat", json=body | {"options": {"num_thread": 1, "num_ctx": 16384}}).json()
        assert "error" not in answer, answer["error"]
        return answer["_debug_info"]["rendered_template"]

    def stops(self):
        shown = self._client.post("/api/show", json={"model": "model"}).json()["parameters"]
        return [line.removeprefix("stop").strip() for line in shown.splitlines()]


@contextmanager
def ollama(folder):
    port = free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    # In one conda prefix with llama.cpp, Ollama would load that package's ggml in place of its own, and crash.
    variables["LD_PRELOAD"] = ":".join(map(str, program("ollama").parents[1].glob("lib/ollama/libggml-base.so")))
    with _serving([program("ollama"), "serve"], folder, port, "/api/version", **variables) as client:
        yield Ollama(client, folder)
