"""`verified` is about token ids as training saw them, and sentencepiece tokenizers differ on text after BOS."""

import shutil

import pytest
from transformers import AutoTokenizer

from chatplate.chat.catalogue import formats
from chatplate_workers.verify.conversations import chat
from tests.support import tiny
from tests.support.commands import edit_json, report

MESSAGES = chat("What is two?", "It is so.", "Name a fruit.")
VICUNA, LLAMA = formats()["vicuna-no-preamble"].with_bos(), formats()["llama-2"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = tiny.make_sentencepiece_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return tiny.pretrain(tmp_path_factory.mktemp("base"), tokenizer)


def ids_of(folder, source):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, chat_template=source, add_generation_prompt=True, return_dict=False)


def test_the_template_keeps_the_space_that_the_tokenizer_put_after_bos(base, tmp_path):
    folder = tiny.tune(base, tmp_path, VICUNA.with_space_after_bos())
    as_a_script_tokenizes = AutoTokenizer.from_pretrained(folder).encode(
        "USER: What is two? ASSISTANT: It is so.</s>USER: Name a fruit. ASSISTANT:"
    )
    assert ids_of(folder, VICUNA.template().source) != as_a_script_tokenizes
    assert ids_of(folder, report("infer", folder)["template"]["source"]) == as_a_script_tokenizes
    assert report("verify", folder, "--template", VICUNA.name)["verdict"] == "mismatch"


@pytest.mark.parametrize("settings", [{}, {"legacy": True}], ids=["legacy unset", "legacy"])
def test_llama_2s_format_is_found_with_one_bos_and_its_own_template_is_verified(base, tmp_path, settings):
    edit_json(shutil.copytree(base, tmp_path / "base") / "tokenizer_config.json", **settings)
    folder = tiny.tune(tmp_path / "base", tmp_path / "tuned", LLAMA)
    edit_json(folder / "tokenizer_config.json", **settings)  # transformers does not save it
    assert ids_of(folder, report("infer", folder)["template"]["source"]) == ids_of(folder, LLAMA.template().source)
    assert report("verify", folder, "--template", "llama-2")["verdict"] == "verified"
