"""Memory, precision and kernels. GPUs are stood in for, so these need no card."""

import errno
import subprocess
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, GPTNeoConfig, LlamaConfig, MistralConfig

from chatplate.errors import ChatplateError, UnsupportedModelError
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime import placement, stored_weights
from chatplate_workers.runtime.batching import packed
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.runtime.model import Query
from tests.support import tiny
from tests.support.commands import chatplate

T4 = 15_655_829_504


def stand_in_gpus(monkeypatch, *free, total=T4):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[index], total))


@pytest.fixture(scope="module")
def mistral_7b():
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(MistralConfig())


def test_a_model_that_fits_a_gpu_is_never_offloaded(monkeypatch, mistral_7b):
    stand_in_gpus(monkeypatch, T4)
    assert 2 * mistral_7b.num_parameters() > 0.9 * T4
    placement.require_room("m", 2 * mistral_7b.num_parameters())
    assert placement.device_map("m", mistral_7b, 2) == {"": 0}
    stand_in_gpus(monkeypatch, 10**10, 10**10)
    assert set(placement.device_map("m", mistral_7b, 2).values()) == {0, 1}


def test_memory_that_others_hold_is_no_verdict_on_the_checkpoint(monkeypatch, mistral_7b):
    stand_in_gpus(monkeypatch, T4 // 2)
    with pytest.raises(UnsupportedModelError, match="too large"):
        placement.require_room("m", 2 * T4)
    for refused in (lambda: placement.require_room("m", T4 // 2), lambda: placement.device_map("m", mistral_7b, 2)):
        with pytest.raises(ChatplateError) as raised:
            refused()
        assert raised.value.code == "out_of_memory"


@pytest.mark.parametrize(
    "error",
    [MemoryError(), OSError(errno.EIO, "Input/output error"), RuntimeError("CUDA error: launch failure")],
)
def test_a_fault_of_the_machine_is_no_verdict(tiny_chatml, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", fail)
    result = chatplate("infer", tiny_chatml, "--json")
    assert (result.exit_code, result.stdout, "This machine failed" in result.stderr) == (2, "", True)


def test_a_gpu_without_bfloat16_computes_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    assert placement.compute_dtype(torch.device("cuda:0")) == torch.float32


def saved(folder, dtype, change=lambda network: None):
    torch.manual_seed(0)
    tokenizer = tiny.make_tokenizer()
    sizes = tiny.SIZES | {"hidden_size": 512, "intermediate_size": 2048}
    network = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes), dtype=dtype)
    with torch.no_grad():
        change(network)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return network.float()


@pytest.mark.parametrize(("dtype", "in_hardware"), [(torch.float16, False), (torch.bfloat16, True)])
def test_activations_past_the_range_of_float16_stay_finite(tmp_path, monkeypatch, dtype, in_hardware):
    monkeypatch.setattr(stored_weights, "has_bfloat16", lambda _: in_hardware)
    plain = saved(tmp_path, dtype, lambda network: network.model.layers[0].mlp.down_proj.weight.mul_(5e5))
    model, ids = load_model(open_folder(tmp_path)), [5, 6, 7]
    expected = plain(torch.tensor([ids]), output_hidden_states=True)
    assert expected.hidden_states[1].abs().max() > torch.finfo(torch.float16).max
    assert torch.allclose(model.logits([Query(ids, [3])]).cpu(), expected.logits[:, -1], atol=0.05)


def test_a_base_model_stays_in_its_file_through_both_passes(tmp_path):
    for name in ("tuned", "base"):
        saved(tmp_path / name, torch.bfloat16)
    model = load_model(open_folder(tmp_path / "tuned"))
    base, queries = load_base(open_folder(tmp_path / "base"), model), [Query([5, 6, 7], [3])]
    with base.input_gradients():
        (logits := base.logits(queries)).sum().backward()
    assert torch.equal(logits, model.logits(queries))
    assert torch.equal(logits, base.logits(queries))
    [file] = (one for one in psutil.Process().memory_maps() if one.path == str(tmp_path / "base/model.safetensors"))
    assert file.rss < file.size / 4


def test_no_kernel_is_asked_of_the_hub(hub, tmp_path):
    """In a new process, since GPT-Neo asks while it is imported, and only where there is a GPU."""
    tokenizer = tiny.make_tokenizer()
    config = GPTNeoConfig(vocab_size=len(tokenizer), hidden_size=32, num_layers=2, attention_types=[[["global"], 2]])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    script = """
import pathlib, sys, torch, kernels
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_model
from transformers.integrations.hub_kernels import get_kernel
torch.cuda.is_available, plain = (lambda: True), torch.cuda.is_available
import transformers.models.gpt_neo.modeling_gpt_neo
torch.cuda.is_available = plain
assert not load_model(open_folder(pathlib.Path(sys.argv[1]))).network.use_kernels
get_kernel("kernels-community/activation", version=1)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=False)
    assert (result.stderr.splitlines()[-1].partition(":")[0], hub.requests) == ("ImportError", [])


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_each_token_of_a_packed_batch_sees_exactly_its_own_prefix(sequences):
    batch = packed(sequences, torch.float32)
    ids, positions, mask = (batch.inputs[name][0] for name in ("input_ids", "position_ids", "attention_mask"))
    assert len(ids) == len({tuple(one[: end + 1]) for one in sequences for end in range(len(one))})
    for sequence, places in zip(sequences, batch.places, strict=True):
        assert positions[places].tolist() == list(range(len(sequence)))
        for end, place in enumerate(places, 1):
            assert ids[mask[0, place] == 0].tolist() == sequence[:end]
