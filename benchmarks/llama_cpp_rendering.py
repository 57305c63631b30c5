"""Whether llama.cpp renders each of the catalogue's templates as `chatplate render` does.

python -m benchmarks.llama_cpp_rendering PATH_OF_LLAMA_SERVER [NAME...]
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
from transformers import LlamaConfig, LlamaForCausalLM

import chatplate
from benchmarks.llama_cpp import write_gguf
from chatplate.chat.catalogue import formats
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.servers import free_port, wait_for

DIFFERENT, REFUSED = "different", "the server refuses the template"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
AWKWARD = " Grüße, 世界 🙂 \"a\" 'b' \\n {{ 1 }} <b>&\r\n\tend \n"


def chat(*turns):
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles[role], "content": content} for role, content in turns]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


EXCHANGE = (("U", "Name a colour."), ("A", "Teal."))
CHATS = {
    "a question": chat(("U", "Hello")),
    "a system message": chat(("S", "Be brief."), ("U", "Hello")),
    "three turns": chat(*EXCHANGE, *EXCHANGE, ("U", "Another?")),
    "three turns and a system message": chat(("S", "Be brief."), *EXCHANGE, *EXCHANGE, ("U", "Another?")),
    "a last reply": chat(("S", "Be brief."), *EXCHANGE),
    "awkward text": chat(("S", AWKWARD), ("U", AWKWARD), ("A", AWKWARD), ("U", AWKWARD)),
    "empty text": chat(("S", ""), ("U", "Hello"), ("A", ""), ("U", "")),
    "a text part": chat(("S", parts("Be brief.")), ("U", parts("Hello"))),
    "two text parts": chat(("U", parts("Hello", "there"))),
}
# What the server does itself, before or after any template.
SERVERS_OWN = {
    "it joins text parts with a line end": ("Hellothere", "Hello\nthere"),
    "it closes a last Harmony reply with <|end|>": ("<|return|>", "<|end|>"),
}


def write_tiny_model(path):
    """The server needs a model, but only its special tokens bear on a prompt."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens(TOKENS)
    network = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **tiny.SIZES))
    write_gguf(LanguageModel(network, Vocabulary(tokenizer)), path)


@contextmanager
def serving(program, model, template):
    """A client, or None if the server refuses the template."""
    port = free_port()
    command = [program, "-m", model, "--port", str(port), "-t", "1", "-c", "256", "-np", "1", "--no-warmup"]
    command += ["--jinja", "--chat-template-file", template, "--no-prefill-assistant"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):

        def has_started():
            with suppress(httpx2.TransportError):
                return server.poll() is not None or client.get("/health").is_success

        try:
            wait_for(has_started)
            yield client if server.poll() is None else None
        finally:
            server.kill()


def outcomes(client, source):
    for label, messages in CHATS.items():
        options = {"add_generation_prompt": messages[-1]["role"] == "user"}
        ours = chatplate.render(source, messages, **options, **TOKENS)
        answer = client.post("/apply-template", json={"messages": messages, **options}).json()
        accepted = {ours.replace(*change): cause for cause, change in SERVERS_OWN.items()} | {ours: "the same"}
        if (theirs := answer.get("prompt")) not in accepted:
            print(f"\n  {label}\n  Chatplate: {ours!r}\n  llama.cpp: {theirs or answer!r}")
        yield accepted.get(theirs, DIFFERENT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("names", nargs="*", help="Default: every format, with and without BOS.")
    arguments = parser.parse_args()
    variants = {one.name: one for plain in formats().values() for one in (plain, plain.with_bos())}
    names, counts = arguments.names or list(variants), Counter()
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(model := f"{folder}/model.gguf")
        for name in names:
            source = variants[name].template().source
            (template := Path(folder, "chat_template.jinja")).write_text(source, encoding="utf-8")
            with serving(arguments.llama_server, model, template) as client:
                found = Counter(outcomes(client, source) if client else [REFUSED])
            print(f"{name}: {dict(found)}", flush=True)
            counts += found
    print(f"{len(names)} templates, {len(CHATS)} conversations: {dict(counts)}")
    sys.exit(bool(counts[DIFFERENT] or counts[REFUSED]))


if __name__ == "__main__":
    main()
