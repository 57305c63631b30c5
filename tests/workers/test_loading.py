import json
import os
import shutil

import pytest
import sentencepiece
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

from chatplate.chat.catalogue import formats
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.model import Query
from tests.support import tiny
from tests.support.commands import chatplate, edit_json, report


def unsupported_because(folder):
    found = report("infer", folder)
    assert found["verdict"] == "unsupported"
    return found["reasons"][0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "not a causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "unheard-of"}, "does not know the model type"),
        ({"hidden_size": 65536, "intermediate_size": 10**6, "num_hidden_layers": 200}, "too large"),
        ({"num_hidden_layers": 10**9}, "too large"),
        ({"num_hidden_layers": 3}, "lack 9 tensors"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
    ],
)
def test_what_cannot_be_run_is_unsupported_with_the_reason(checkpoint_copy, config, cause):
    edit_json(checkpoint_copy / "config.json", **config)
    assert cause in unsupported_because(checkpoint_copy)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}),
        ("config.json", {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}),
        ("tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}),
    ],
)
def test_a_checkpoints_code_never_runs(checkpoint_copy, tmp_path, file, changes):
    (checkpoint_copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(checkpoint_copy / file, **changes)
    assert "remote code" in unsupported_because(checkpoint_copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("saved_as", ["LlamaForCausalLM", "LLaMAForCausalLM"])
def test_what_transformers_has_built_in_runs_without_the_checkpoints_code(checkpoint_copy, saved_as):
    (checkpoint_copy / "own.py").write_text("raise SystemExit")
    edit_json(checkpoint_copy / "config.json", architectures=[saved_as], auto_map={"AutoModelForCausalLM": "own.Own"})
    assert type(load_model(open_folder(checkpoint_copy)).network) is LlamaForCausalLM


def test_tokens_that_the_weights_lack_are_named(tiny_base, tmp_path):
    folder = shutil.copytree(tiny_base, tmp_path / "checkpoint")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    found = report("infer", folder)
    assert (found["verdict"], found["confidence"]) == ("inconclusive", 0)
    assert "has <|user|>, <|assistant|>, but its weights have no embeddings" in found["reasons"][0]
    LlamaForCausalLM(LlamaConfig(vocab_size=500, **tiny.SIZES)).save_pretrained(folder)
    assert "embeddings for 500" in unsupported_because(folder)


def test_a_vision_language_model_runs_its_text_path_under_its_processors_template(tiny_chatml, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(tiny_chatml)
    vision = {"model_type": "clip_vision_model", **tiny.SIZES}
    network = LlavaForConditionalGeneration(LlavaConfig(text_config=text.config, vision_config=vision))
    network.model.language_model, network.lm_head = text.model, text.lm_head
    network.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_chatml).save_pretrained(tmp_path)
    found = report("infer", tmp_path)
    assert found["template"]["name"] == "chatml"
    assert any("this template writes only text" in one for one in found["undetermined"])
    only_parts = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": only_parts}))
    edit_json(tmp_path / "tokenizer_config.json", chat_template=formats()["alpaca"].template().source)
    assert report("verify", tmp_path)["template"]["source"] == only_parts


def test_a_pickle_is_read_for_its_tensors_alone(checkpoint_copy, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (checkpoint_copy / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder()}, checkpoint_copy / "pytorch_model.bin")
    assert "cannot load the weights" in unsupported_because(checkpoint_copy)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_ask_for_a_downloaded_kernel(hub, checkpoint_copy):
    kernel = "kernels-community/flash-attn"
    edit_json(checkpoint_copy / "config.json", attn_implementation=kernel, _attn_implementation=kernel)
    assert load_model(open_folder(checkpoint_copy)).network.config._attn_implementation == "sdpa"
    assert hub.requests == []


def test_damaged_and_missing_files_are_named(checkpoint_copy):
    (checkpoint_copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "cannot load the weights" in unsupported_because(checkpoint_copy)
    (checkpoint_copy / "model.safetensors").unlink()
    assert "no PyTorch weights" in unsupported_because(checkpoint_copy)
    (checkpoint_copy / "config.json").write_text("{")
    result = chatplate("infer", checkpoint_copy)
    assert (result.exit_code, f"config.json in {checkpoint_copy} is not valid JSON" in result.stderr) == (2, True)


def test_a_model_that_is_too_large_is_not_downloaded_and_its_leads_are_marked_untested(hub, checkpoint_copy):
    parent = hub.add({"chat_template.jinja": b"T"}, "owner/Parent")
    edit_json(checkpoint_copy / "config.json", hidden_size=65536, intermediate_size=10**6, num_hidden_layers=200)
    (checkpoint_copy / "README.md").write_text(f"---\nbase_model: {parent.id}\n---\nUses the ChatML format.")
    found = report("infer", hub.add(checkpoint_copy).id)
    assert (found["verdict"], found["template"]) == ("unsupported", None)
    assert [(one["name"], one["conversations"]) for one in found["candidates"]] == [("from-parent", 0), ("chatml", 0)]
    assert not any("safetensors" in path for _, path in hub.requests)


def test_a_gated_model_is_unsupported(hub, tiny_chatml, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "gated" in unsupported_because(hub.add(tiny_chatml, gated=True).id)


@pytest.mark.parametrize("layout", ["sharded", "bin", "short context"])
def test_old_layouts_work(hub, checkpoint_copy, layout):
    weights = checkpoint_copy / "model.safetensors"
    if layout == "sharded":
        AutoModelForCausalLM.from_pretrained(checkpoint_copy).save_pretrained(
            checkpoint_copy / "x", max_shard_size="200KB"
        )
        weights.unlink()
        for path in (checkpoint_copy / "x").glob("model*"):
            shutil.move(path, checkpoint_copy)
        shutil.rmtree(checkpoint_copy / "x")
    elif layout == "bin":
        torch.save(load_file(weights), checkpoint_copy / "pytorch_model.bin")
        weights.unlink()
    else:
        edit_json(checkpoint_copy / "config.json", max_position_embeddings=96)
    (checkpoint_copy / "generation_config.json").unlink()
    assert report("infer", hub.add(checkpoint_copy).id)["template"]["name"] == "chatml"


def test_a_sentencepiece_tokenizer_that_adds_bos_gets_a_template_that_does(tmp_path):
    folder = tmp_path / "base"
    folder.mkdir()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.WORDS),
            model_writer=file,
            vocab_size=900,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=900, **tiny.SIZES)).save_pretrained(folder)
    tuned = tiny.tune(folder, tmp_path / "tuned", formats()["vicuna-no-preamble"].with_bos())
    shutil.copy(tuned / "model.safetensors", folder)
    assert report("infer", folder)["template"]["name"] == "vicuna-no-preamble-bos"


def test_an_adapter_runs_on_the_base_that_it_names(hub, tiny_base, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(r=32, lora_alpha=64, target_modules="all-linear", modules_to_save=["lm_head"])
    folder = tiny.tune(
        tiny_base, tmp_path / "adapter", formats()["zephyr"], wrap=lambda model: get_peft_model(model, settings)
    )
    base = hub.add(tiny_base)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=base.id)
    (folder / "README.md").unlink()
    found = report("infer", hub.add(folder).id)
    assert (found["template"]["name"], found["base_model"]) == ("zephyr", base.id)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny_base))
    assert "base model is missing" in unsupported_because(hub.add(folder).id)


def test_batches_shrink_when_memory_runs_out_and_the_scores_stay_the_same(tiny_chatml):
    model = load_model(open_folder(tiny_chatml))
    queries = [Query(list(range(3 + extra, 20 + 2 * extra)), [5, 9]) for extra in range(8)]
    expected = [sum(model.predict([query])[0].log_probs.values()) for query in queries]

    def fits_two_rows(_, inputs):
        if inputs[0].numel() > 60:
            raise torch.OutOfMemoryError

    model.network.get_input_embeddings().register_forward_pre_hook(fits_two_rows)
    assert [sum(one.log_probs.values()) for one in model.predict(queries)] == pytest.approx(expected, abs=1e-3)
