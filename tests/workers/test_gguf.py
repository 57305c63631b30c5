"""GGUF files run with their own weights, tokenizer, template and stop ids."""

import json

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chatplate.chat.catalogue import formats
from chatplate.hub.checkpoint import Checkpoint, open_checkpoint, open_folder
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.model import Query
from tests.support.commands import chatplate, report


def convert(folder, path, *, kind="F16", template=None, architecture="llama", stop=None):
    """A Llama checkpoint with a byte-level tokenizer, laid out as llama.cpp's converter does it."""
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    config, writer = network.config, gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3 if token in tokenizer.added_tokens_decoder else 1 for token in range(len(tokenizer))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if stop:
        writer.add_eot_token_id(tokenizer.convert_tokens_to_ids(stop))
    if template:
        writer.add_chat_template(formats()[template].template().source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.detach().float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_gives_the_tokens_and_probabilities_of_the_checkpoint_that_it_came_from(tiny_chatml, tmp_path):
    (tmp_path / "tokenizer.json").write_text("another model's")
    file = convert(tiny_chatml, tmp_path / "model.gguf")
    converted, original = load_model(open_checkpoint(str(file))), load_model(open_folder(tiny_chatml))
    text = "<|im_start|>user\nIs ice cold?<|im_end|>\n"
    ids = original.vocabulary.tokenizer.encode(text)
    assert converted.vocabulary.tokenizer.encode(text) == ids
    ours, theirs = (one.logits([Query(ids, range(1, len(ids)))]) for one in (converted, original))
    assert torch.allclose(ours, theirs, atol=0.05)


def test_a_quantized_file_is_identified_and_its_missing_stop_is_named(tiny_chatml, tiny_base, tmp_path):
    found = report("infer", convert(tiny_chatml, tmp_path / "Model.Q8_0.GGUF", kind="Q8_0"), "--base", tiny_base)
    assert (found["template"]["name"], found["unconfigured_stop_tokens"]) == ("chatml", ["<|im_end|>"])
    assert (found["gguf_file"], found["base_model"]) == ("Model.Q8_0.GGUF", None)
    assert "Quantized weights cannot be compared" in found["reasons"][-1]


def test_a_repositorys_files_are_verified_each_with_its_own_template(hub, tiny_chatml, tmp_path):
    right = convert(tiny_chatml, tmp_path / "right", kind="Q8_0", template="chatml", stop="<|im_end|>")
    wrong = convert(tiny_chatml, tmp_path / "wrong", template="alpaca")
    repo = hub.add({"m-Q8_0.gguf": right.read_bytes(), "m-f16.gguf": wrong.read_bytes(), "mmproj-Q4_K_M.gguf": b""})
    found = report("verify", repo.id)
    assert (found["verdict"], found["gguf_file"], found["unconfigured_stop_tokens"]) == ("verified", "m-Q8_0.gguf", [])
    assert not any("f16" in path for _, path in hub.requests)
    assert report("verify", f"{repo.id}:F16")["verdict"] == "mismatch"
    assert "no GGUF file with 'Q2_K'" in chatplate("verify", f"{repo.id}:Q2_K").stderr


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["a.Q2_K.gguf", "a.Q4_K_M.gguf", "a.Q8_0.gguf"], "a.Q4_K_M.gguf"),
        (["a-Q4_K_M-00001-of-00002.gguf", "a-Q2_K.gguf"], "a-Q2_K.gguf"),
        (["a.gguf", "config.json"], "a.gguf"),
        (["a.gguf", "config.json", "model.safetensors"], None),
        (["mmproj-a-f16.gguf", "imatrix.gguf"], None),
    ],
)
def test_which_file_of_several_runs(files, chosen):
    assert Checkpoint("a", frozenset(files)).gguf_file == chosen


def test_a_file_that_cannot_be_run_says_why(tiny_chatml, tmp_path):
    found = report("infer", convert(tiny_chatml, tmp_path / "a.gguf", architecture="unheard-of"))
    assert found["reasons"] == ["transformers cannot read GGUF files of the unheard-of architecture."]
    whole = convert(tiny_chatml, tmp_path / "b.gguf")
    whole.write_bytes(whole.read_bytes()[:-5000])
    assert "files are whole" in report("infer", whole)["reasons"][0]
    whole.write_text("version https://git-lfs.github.com/spec/v1")
    result = chatplate("infer", whole)
    assert (result.exit_code, "Check that the file is whole" in result.stderr) == (2, True)
