"""A stranger's model, loaded for the playground."""

import json
from functools import wraps

import pytest
from tokenizers import Tokenizer, models, normalizers

from chatplate.chat.sandbox import Output
from chatplate.errors import InvalidInputError
from chatplate.hub import public_models
from tests.support.hub import StandInHub

CONFIG = {"tokenizer_config.json": json.dumps({"chat_template": "{{ messages }}", "eos_token": "<end>"}).encode()}


def test_a_private_or_gated_model_reads_like_one_that_does_not_exist(hub):
    for hub_id in (hub.add(CONFIG, private=True).id, hub.add(CONFIG, gated=True).id, "no/such"):
        with pytest.raises(InvalidInputError, match=f"^The Hub has no public model {hub_id} that is not gated"):
            public_models.load(hub_id, None)
    assert not [path for _, path in hub.requests if "/resolve/" in path]


def test_a_model_with_no_fast_tokenizer_still_gives_its_template_and_special_tokens(hub):
    repo = hub.add(CONFIG | {"model.safetensors": b"never fetched"})
    model = public_models.load(repo.id, None)
    assert (model.reference, model.templates) == (f"{repo.id}@{repo.head}", {"default": "{{ messages }}"})
    assert model.table.special_tokens == {"eos_token": "<end>"}
    assert not [path for _, path in hub.requests if path.endswith("safetensors")]
    with pytest.raises(InvalidInputError, match=r"has no tokenizer\.json"):
        model.tokens(Output("a"))


def test_a_tokenizer_that_takes_all_memory_fails_in_its_own_process(hub):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.normalizer = normalizers.Replace("a", "b" * 2_000_000)
    model = public_models.load(hub.add(CONFIG | {"tokenizer.json": tokenizer.to_str().encode()}).id, None)
    with pytest.raises(InvalidInputError, match="too much time or memory"):
        model.tokens(Output("a" * 20_000))


def test_a_gguf_repository_gives_the_template_that_the_hub_has_read_from_its_header(monkeypatch, request):
    info, header = StandInHub.info, {"total": 5, "chat_template": "{{ messages }}", "bos_token": "<bos>"}
    monkeypatch.setattr(StandInHub, "info", wraps(info)(lambda hub, **route: info(hub, **route) | {"gguf": header}))
    hub = request.getfixturevalue("hub")
    repo = hub.add({"model-Q4_0.gguf": b"never fetched"})
    model = public_models.load(repo.id, None)
    assert (model.templates, model.table.special_tokens) == ({"default": "{{ messages }}"}, {"bos_token": "<bos>"})
    assert not [path for _, path in hub.requests if "/resolve/" in path]
