"""The verdicts on real models, through the command line, with their wall time and peak memory.

python -m benchmarks.real_models
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chatplate.hub.checkpoint import open_on_hub

CHAT = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
BASE = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "distilbert/distilgpt2"]


def strip(repo_id: str, folder: Path) -> Path:
    """Links a model into a folder without its template, card or name."""
    checkpoint = open_on_hub(repo_id)
    checkpoint.fetch_weights()
    for path in checkpoint.fetch_tokenizer_and_config().iterdir():
        if path.name in ("config.json", "tokenizer_config.json"):
            settings = checkpoint.settings(path.name)
            kept = {key: value for key, value in settings.items() if key not in ("chat_template", "_name_or_path")}
            (folder / path.name).write_text(json.dumps(kept))
        elif path.name != "README.md":
            (folder / path.name).symlink_to(path.resolve())
    return folder


def run(label: str, *arguments: object) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "chatplate", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        report = json.load(process.stdout)
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e9
    name = report["template"]["name"] if report["template"] else "-"
    print(f"{label:62} {report['verdict']:10} {name:8} {time.perf_counter() - start:5.1f} s {peak:.2f} GB", flush=True)


def main() -> None:
    for repo_id in CHAT + BASE:
        with tempfile.TemporaryDirectory() as temporary:
            folder = strip(repo_id, Path(temporary))
            run(f"infer {repo_id}", "infer", folder)
            if repo_id in CHAT:
                run(f"verify {repo_id} --template alpaca", "verify", folder, "--template", "alpaca")
            if repo_id == CHAT[0]:
                run(f"infer {repo_id} --base", "infer", folder, "--base", BASE[0])


if __name__ == "__main__":
    main()
