"""Our shortcuts through a model give what its plain forward pass gives, whatever the architecture."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from chatplate.chat.catalogue import formats
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.contexts import Feed, choose_context
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.runtime.model import Query
from chatplate_workers.runtime.packed_weights import PackedWeights
from chatplate_workers.verify.alignment import WeightDelta
from chatplate_workers.verify.candidates import from_format
from chatplate_workers.verify.targets import Targets
from tests.support import tiny

ATTENTION = {"num_attention_heads": 4, "intermediate_size": 64}
GROUPED = {**ATTENTION, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {"num_attention_heads": 4},
    "gpt_neox": ATTENTION,
    "opt": {"num_attention_heads": 4, "ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {"num_attention_heads": 4},
    "falcon": {"num_attention_heads": 4},
    "mpt": {"num_attention_heads": 4},
    "gemma2": {**GROUPED, "head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 0.5},
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@torch.no_grad()
def test_predicting_decoding_and_aligning(model_type, tmp_path):
    torch.manual_seed(0)
    tokenizer = tiny.make_tokenizer()
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "eos_token_id": 0,
        "bos_token_id": 0,
    }
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **ARCHITECTURES[model_type]))
    for name, noise in (("base", 0.3), ("tuned", 0.01)):
        for parameter in plain.parameters():
            parameter += noise * torch.randn_like(parameter)
        plain.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    model = load_model(open_folder(tmp_path / "tuned"))
    delta = WeightDelta(model, load_base(open_folder(tmp_path / "base"), model.vocabulary))

    ids = list(range(300, 320))
    expected = plain(torch.tensor([ids])).logits[0].log_softmax(-1)
    longer, shorter = model.predict([Query(ids, [19]), Query(ids[:17], [5])], delta.overlap_sensor)
    assert longer.log_probs[19] == pytest.approx(float(expected[18, ids[19]]), abs=1e-3)
    assert shorter.log_probs[5] == pytest.approx(float(expected[4, ids[5]]), abs=1e-3)
    assert min(shorter.sensed) > 0
    # Padding must not reach a gradient: a format aligns the same beside a longer one as alone.
    short, long = (
        from_format(formats()[name], "catalogue", model.vocabulary) for name in ("openbuddy", "deepseek-chat")
    )
    targets = Targets(model, short.delimiters)
    alone, together = delta.align([short], targets)[0], delta.align([short, long], targets)[0]
    assert vars(together) == pytest.approx(vars(alone), abs=1e-3)
    assert 0 < abs(alone.header) < 1

    greedy = list(ids)
    for _ in range(4):
        greedy.append(int(plain(torch.tensor([greedy])).logits[0, -1].argmax()))
    context, other = choose_context(model), [*ids[:12], 9, 8, 7]
    context.begin([ids, other])
    with PackedWeights(model).in_use():
        for feeds in ([Feed(0, ids, 1), Feed(1, other, 2)], [Feed(0, greedy, 3), Feed(1, [*other, 6], 1)]):
            for feed, logits in zip(feeds, context.read(feeds), strict=True):
                assert torch.allclose(logits, plain(torch.tensor([feed.ids])).logits[0, -feed.logits :], atol=1e-3)
    assert model.generate([ids, [*ids, 7, 7, 7]], lambda *_: False, 4)[0] == greedy[20:]
