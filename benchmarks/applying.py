"""The rows for `apply`."""

import shutil
import sys

import gguf
import numpy as np

from benchmarks.timing import Row
from chatplate.chat.catalogue import find_template

CHATML = find_template("chatml").source
VOCABULARY = 150_000  # as Qwen's
# What `apply` does to a folder, less its checks.
SCRIPT = """\
import sys
from transformers import AutoTokenizer, GenerationConfig

folder, source = sys.argv[1:]
tokenizer, generation = AutoTokenizer.from_pretrained(folder), GenerationConfig.from_pretrained(folder)
tokenizer.chat_template, generation.eos_token_id = source, tokenizer.convert_tokens_to_ids("<|im_end|>")
tokenizer.save_pretrained(folder)
generation.save_pretrained(folder)
"""


def gguf_file(bench, megabytes):
    if not (path := bench.folder / f"{megabytes}.gguf").exists():
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_token_list(["</s>", "<|im_start|>", "<|im_end|>", *map(str, range(VOCABULARY))])
        writer.add_token_types([3, 3, 3] + [1] * VOCABULARY)
        writer.add_token_merges([f"{number} 0" for number in range(VOCABULARY)])
        writer.add_eos_token_id(0)
        for number in range(megabytes):
            writer.add_tensor(f"blk.{number}.weight", np.broadcast_to(np.float32(number), (512, 512)))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    (bench.folder / "new.gguf").unlink(missing_ok=True)
    return path, bench.folder / "new.gguf"


def apply_to_gguf(bench, megabytes):
    old, new = gguf_file(bench, megabytes)
    return bench.chatplate("apply", old, "--template", "chatml", "--output", new)


def new_metadata(bench, megabytes):
    options = ["--chat-template", CHATML, "--special-token-by-id", "eot", 2]
    return bench.run(sys.executable, "-m", "gguf.scripts.gguf_new_metadata", *gguf_file(bench, megabytes), *options)


def folder(bench):
    return shutil.copytree(bench.real_model, bench.new_path(), ignore=shutil.ignore_patterns("*.safetensors"))


def apply_to_folder(bench, _):
    return bench.chatplate("apply", folder(bench), "--template", "chatml")


def save_by_script(bench, _):
    return bench.run(sys.executable, "-c", SCRIPT, folder(bench), CHATML)


ROWS = [
    Row("`apply` to a folder", "checkpoint", (1,), apply_to_folder, "a transformers script", save_by_script),
    Row("`apply` to a GGUF file", "MiB", (400,), apply_to_gguf, "gguf-new-metadata", new_metadata),
]
