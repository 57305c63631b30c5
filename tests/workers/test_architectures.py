"""Our shortcuts through a model give what its plain forward pass gives, whatever the architecture."""

import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from chatplate.chat.catalogue import formats
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime import stored_weights
from chatplate_workers.runtime.contexts import Feed, choose_context, generate
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.runtime.model import Query
from chatplate_workers.runtime.packed_weights import PackedWeights
from chatplate_workers.verify.alignment import measure_alignments
from chatplate_workers.verify.candidates import from_format
from chatplate_workers.verify.conversations import PROBES
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.edits import ROLE_WORDS
from chatplate_workers.verify.role_words import score_words
from chatplate_workers.verify.targets import Targets
from chatplate_workers.verify.variance import measure_variances
from tests.support import tiny

HEADS = {"num_attention_heads": 4}
ATTENTION = {**HEADS, "intermediate_size": 64}
GROUPED = {**ATTENTION, "num_key_value_heads": 2}
SIZED = {**GROUPED, "head_dim": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA_NET = {
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    "layer_types": ["linear_attention", "full_attention"],
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
SHORT_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# One of each way to attend, to mix tokens or to route them.
ARCHITECTURES = {
    "llama": GROUPED,
    "mistral": {**SIZED, "sliding_window": 21},
    "qwen3": SIZED,
    "phi3": {**GROUPED, "rope_parameters": SHORT_ROPE, "original_max_position_embeddings": 400},
    "cohere": GROUPED,
    "glm4": SIZED,
    "gpt2": HEADS,
    "gptj": {**HEADS, "rotary_dim": 4},
    "gpt_neo": {**HEADS, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gpt_neox": ATTENTION,
    "gpt_bigcode": HEADS,
    "opt": {**HEADS, "ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": HEADS,
    "falcon": HEADS,
    "mpt": HEADS,
    "gemma2": {**SIZED, "sliding_window": 8, "final_logit_softcapping": 0.5},
    "gemma3_text": {**SIZED, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {**GROUPED, "num_local_experts": 4, "output_router_logits": True},
    "gpt_oss": {**SIZED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 64},
    "deepseek_v3": {**ATTENTION, **LATENT, **ROUTED, "num_key_value_heads": 4, "first_k_dense_replace": 1},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {**SIZED, **DELTA_NET},
    "bamba": {**GROUPED, **MAMBA, "attn_layer_indices": [1]},
    "mamba": {},
    "rwkv": {"rescale_every": 1},
    "llava": GROUPED,
}


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def random_network(model_type, tokenizer):
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 2, **ARCHITECTURES[model_type]}
    sizes |= {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
    if model_type != "llava":
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes))
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "num_hidden_layers": 1, **ATTENTION}
    config = AutoConfig.for_model(model_type, text_config={"model_type": "llama", **sizes}, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_predicting_decoding_and_aligning(model_type, tokenizer, tmp_path, monkeypatch):
    # As for large weights on a CPU or a GPU without bfloat16.
    monkeypatch.setattr(stored_weights, "MIN_ELEMENTS", 0)
    monkeypatch.setattr(stored_weights, "BLOCK_ELEMENTS", 2**13)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    torch.manual_seed(0)
    network = random_network(model_type, tokenizer).bfloat16()
    for name, noise in (("base", 0.3), ("tuned", 0.02)):
        for parameter in network.parameters():
            parameter += noise * torch.randn_like(parameter)
        network.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    network = type(network).from_pretrained(tmp_path / "tuned", dtype=torch.float32)

    def plain(ids):
        return network(torch.tensor([ids]), use_cache=False).logits[0]

    model = load_model(open_folder(tmp_path / "tuned"))
    delta = WeightDelta(model, load_base(open_folder(tmp_path / "base"), model))

    ids = list(range(300, 320))
    other = [*ids[:12], 9, 8, 7, 6, 5]
    queries = [Query(ids, [5, 19]), Query(other, [5, 14]), Query(ids[1:], [9])]
    for query, found in zip(queries, model.predict(queries), strict=True):
        expected = {at: float(plain(query.ids).log_softmax(-1)[at - 1, query.ids[at]]) for at in query.positions}
        assert found.log_probs == pytest.approx(expected, abs=5e-3)
    # Padding must not reach a gradient: a format aligns the same beside a longer one as alone.
    short, long = (
        from_format(formats()[name], "catalogue", model.vocabulary) for name in ("openbuddy", "deepseek-chat")
    )
    targets = Targets(model, short.delimiters)
    alone, together = (measure_alignments(delta, group, targets)[0] for group in ([short], [short, long]))
    assert together == pytest.approx(alone, abs=1e-3)
    assert 0 < abs(alone.header) < 1
    groups = [short.delimiters], [short.delimiters, long.delimiters]
    alone, together = (measure_variances(delta, group, PROBES)[0] for group in groups)
    assert together == pytest.approx(alone, rel=1e-2)
    assert min(alone) > 0
    assert delta.token_scores.isfinite().all()
    for role, found in score_words(delta, long.delimiters, targets).items():
        assert math.isfinite(found.scores[long.role_words[role]])
        assert len(set(found.scores.values())) > len(ROLE_WORDS) / 2

    greedy = list(ids)
    for _ in range(4):
        greedy.append(int(plain(greedy)[-1].argmax()))
    context = choose_context(model, len(greedy))
    context.begin([ids, other])
    with PackedWeights(model).in_use():
        for feeds in ([Feed(0, ids, 1), Feed(1, other, 2)], [Feed(0, greedy, 3), Feed(1, [*other, 6], 1)]):
            for feed, logits in zip(feeds, context.read(feeds), strict=True):
                assert torch.allclose(logits.cpu(), plain(feed.ids)[-feed.logits :], atol=5e-3)
    assert generate(model, [ids, [*ids, 7, 7, 7]], lambda *_: False, 4)[0] == greedy[20:]
