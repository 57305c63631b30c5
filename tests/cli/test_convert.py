from datetime import date

import pytest

from chatplate.chat.catalogue import find_template
from tests.support import runtimes
from tests.support.commands import chatplate
from tests.support.conversions import assert_same_prompts, chat
from tests.support.gguf_files import write_gguf

CHATML = find_template("chatml").source
AWKWARD = '{% for m in messages %}{{ \'""" {{ \\\\ \u00a0\' + m.role + m.content + eos_token }}{% endfor %}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("with space") / "tiny.gguf"
    return write_gguf(path, {"default": CHATML, "tool_use": "Tools\r\n"})


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with runtimes.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def for_ollama(source, model, tmp_path):
    (file := tmp_path / "t.jinja").write_text(source, encoding="utf-8")
    return chatplate("convert", file, "--to", "ollama", "--tokenizer", model)


def test_jinja_is_the_exact_bytes_from_a_gguf_file_or_a_commit(model, hub):
    assert chatplate("convert", model, "--to", "jinja").stdout == CHATML
    assert chatplate("convert", model, "--to", "jinja", "--name", "tool_use").stdout_bytes == b"Tools\r\n"
    repo = hub.add({"chat_template.jinja": b"First"})
    first = repo.head
    repo.commit({"chat_template.jinja": b"Second"})
    assert chatplate("convert", repo.id, "--to", "jinja", "--revision", first).stdout == "First"


@pytest.mark.parametrize("name", ["chatml", "llama-2", "mistral-3", "dolly", "awkward"])
def test_ollama_writes_our_prompts(name, model, ollama, tmp_path):
    source = AWKWARD if name == "awkward" else find_template(name).source
    assert_same_prompts(source, for_ollama(source, model, tmp_path).stdout, ollama)
    assert ollama.stops() == [{"chatml": '"<|im_end|>"', "dolly": '"### End"'}.get(name, '"</s>"')]


def test_ollama_keeps_the_date_current_and_a_last_reply_open(model, ollama, tmp_path):
    modelfile = for_ollama("{{ strftime_now('%Y-%m-%d') }}" + CHATML, model, tmp_path).stdout
    assert str(date.today().year) not in modelfile.partition("\n")[2]  # noqa: DTZ011
    ollama.create(modelfile)
    assert ollama.prompt(chat("u:1", "a:2"))[10:] == "<|im_start|>user\nu:1<|im_end|>\n<|im_start|>assistant\na:2"


def test_what_a_modelfile_cannot_say_is_refused_or_noted(model, tmp_path):
    for arguments, cause in [(["alpaca"], "--tokenizer"), (["chatglm-2", "--tokenizer", model], "numbered")]:
        result = chatplate("convert", *arguments, "--to", "ollama")
        assert (result.exit_code, result.stdout, cause in result.stderr) == (2, "", True)
    assert "fixed at today's" in for_ollama("{{ strftime_now('%d %b %Y') }}" + CHATML, model, tmp_path).stderr
    without_bos = chatplate("convert", "llama-3", "--to", "ollama")
    assert "<s>" not in without_bos.stdout
    assert "add_bos_token" in without_bos.stderr
    for arguments in (["llama-3", "--tokenizer", model], ["chatml"]):
        assert "add_bos_token" not in chatplate("convert", *arguments, "--to", "ollama").stderr
