"""Quantized checkpoints run wherever their extra is installed."""

import shutil
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.verify.delta import WeightDelta
from tests.support.commands import edit_json, report


def with_bitsandbytes(folder, output, **settings):
    network = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**settings))
    network.save_pretrained(output)
    AutoTokenizer.from_pretrained(folder).save_pretrained(output)
    return output


def with_compressed_tensors(folder, output):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    network = AutoModelForCausalLM.from_pretrained(folder)
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    apply_quantization_config(network, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in network.modules():
        if found := getattr(layer, "quantization_scheme", None):
            groups = layer.weight.detach().unflatten(1, (-1, 32))
            layer.weight_scale.data = calculate_qparams(groups.amin(-1), groups.amax(-1), found.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(network, quantization_format="pack-quantized")
    compressor.compress_model(network)
    network.save_pretrained(output)
    compressor.update_config(output)
    AutoTokenizer.from_pretrained(folder).save_pretrained(output)
    return output


QUANTIZERS = {
    "4 bits": lambda *paths: with_bitsandbytes(*paths, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "8 bits": lambda *paths: with_bitsandbytes(*paths, load_in_8bit=True),
    "compressed-tensors": with_compressed_tensors,
}


@pytest.mark.parametrize("method", QUANTIZERS)
def test_a_quantized_copy_has_the_format_of_its_original(tiny_chatml, tmp_path, method):
    folder = QUANTIZERS[method](tiny_chatml, tmp_path / "quantized")
    assert open_folder(folder).quantization
    assert report("infer", folder)["template"]["name"] == "chatml"


def test_the_change_that_an_adapter_makes_to_a_quantized_base_is_known_exactly(tiny_base, tmp_path):
    base = QUANTIZERS["4 bits"](tiny_base, tmp_path / "base")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules=["q_proj"]))
    layer = adapted.get_base_model().model.layers[1].self_attn.q_proj
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-3)
    adapted.save_pretrained(tmp_path / "adapter")
    model = load_model(open_folder(tmp_path / "adapter"))
    delta = WeightDelta(model, load_base(open_folder(base), model))
    assert delta.layers == ["layers.1.self_attn.q_proj"]
    assert torch.allclose(delta._difference(delta.layers[0]), layer.get_delta_weight("default"), atol=1e-6)
    assert report("infer", tmp_path / "adapter")["base_model"] == str(base)


@pytest.mark.parametrize(("method", "extra"), [("bitsandbytes", "bitsandbytes"), ("awq", "gptq"), ("gptq", "gptq")])
def test_without_its_extra_it_names_that_and_the_original(hub, tiny_chatml, tmp_path, monkeypatch, method, extra):
    for module in ("bitsandbytes", "gptqmodel"):
        monkeypatch.setitem(sys.modules, module, None)
    original, folder = hub.add(tiny_chatml), shutil.copytree(tiny_chatml, tmp_path / "quantized")
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    (folder / "README.md").write_text(f"---\nbase_model: {original.id}\n---\n")
    found = report("infer", hub.add(folder).id)
    assert found["verdict"] == "unsupported"
    assert f"[worker,{extra}]" in found["reasons"][0]
    assert f"quantized from {original.id}" in found["reasons"][1]
    assert not any("safetensors" in path for _, path in hub.requests)
