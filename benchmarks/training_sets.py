"""`check --data` and `render --tokens` beside `datasets.map` with `apply_chat_template`, which all tokenize.

python -m benchmarks.training_sets [ROWS]    (it needs `pip install datasets`, and GNU time)
"""

import json
import os
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
from itertools import cycle
from pathlib import Path

import tokenizers

from benchmarks import SMOL_CHAT
from chatplate.hub.checkpoint import open_on_hub

# In batches, which is its fastest way.
PEER = """
import sys, datasets, pyarrow.compute, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = datasets.load_dataset("json", data_files=sys.argv[2], split="train", cache_dir=sys.argv[3])
rows = rows.map(lambda batch: tokenizer.apply_chat_template(batch["messages"]), batched=True, remove_columns="messages")
print(pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["input_ids"])))
"""


def paragraphs(chooser):
    """Distinct ones, from the installed packages' docstrings. A short list of words would flatter a cache of words."""
    folder, found = Path(sysconfig.get_path("stdlib")), {}
    for root in (folder, Path(tokenizers.__file__).parents[1]):
        for path in sorted(root.rglob("*.py")):
            for docstring in path.read_text("utf-8", "replace").split('"""')[1::2]:
                for text in re.split(r"\n\s*\n", docstring):
                    if 60 < len(text := " ".join(text.split())) < 2000:
                        found[text] = None
    return chooser.sample(list(found), len(found))


def write_rows(path, count):
    chooser = random.Random(0)
    texts, roles = cycle(paragraphs(chooser)), ("user", "assistant")
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            turns = [{"role": roles[turn % 2], "content": next(texts)} for turn in range(chooser.choice([2, 4, 6]))]
            file.write(json.dumps({"messages": turns}) + "\n")


def measure(name, folder, count_tokens, *command):
    timing, output = folder / "timing", folder / "output"
    with output.open("wb") as file:
        timed = ["time", "--quiet", "--format=%e %U %S %M", f"--output={timing}", sys.executable, *map(str, command)]
        done = subprocess.run(timed, stdout=file, stderr=subprocess.PIPE, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    if not output.stat().st_size:
        sys.exit(done.stderr.decode())
    wall, user, system, peak = map(float, timing.read_text().split())
    with output.open(encoding="utf-8") as lines:
        tokens = sum(count_tokens(json.loads(line)) for line in lines)
    print(f"{name:16}{wall:6.1f} s by the clock{user + system:6.1f} s of CPU{peak / 1024:6.0f} MiB{tokens:12,} tokens")
    return tokens


def main(rows=50_000):
    model = open_on_hub(SMOL_CHAT).fetch_tokenizer_and_config()
    with tempfile.TemporaryDirectory() as name:
        write_rows(data := (folder := Path(name)) / "train.jsonl", rows)
        check = ("-m", "chatplate", "check", model, "--data", data, "--max-length", 2048, "--json")
        render = ("-m", "chatplate", "render", model, data, "--tokens")
        counts = {
            measure("check --data", folder, lambda found: found[0]["data_summary"]["tokens"]["total"], *check),
            measure("render --tokens", folder, lambda row: len(row["input_ids"]), *render),
            measure("datasets.map", folder, int, "-c", PEER, model, data, folder / "cache"),
        }
    # transformers rebuilds this tokenizer without its rule for digits, which changes the tokens of a rare one like ³.
    if max(counts) > 1.00001 * min(counts):
        sys.exit("They count different numbers of tokens, so their times mean nothing.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
