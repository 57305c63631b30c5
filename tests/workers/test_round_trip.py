from transformers import AutoTokenizer, GenerationConfig

from chatplate.chat.catalogue import find_template
from chatplate.hub.checkpoint import open_folder
from chatplate.report import Report, Sample
from chatplate_workers.round_trip import checked_record
from tests.support.commands import report


def test_write_adds_the_template_and_the_stop(checkpoint_copy):
    assert report("infer", checkpoint_copy, "--write")["unconfigured_stop_tokens"] == []
    end_of_turn = AutoTokenizer.from_pretrained(checkpoint_copy).convert_tokens_to_ids("<|im_end|>")
    assert GenerationConfig.from_pretrained(checkpoint_copy).eos_token_id == [0, end_of_turn]


def test_an_edit_that_gives_other_tokens_than_were_verified_is_refused(checkpoint_copy):
    verified = Sample(prompt="User: What is the capital of France?\nAssistant:", reply="Paris", stopped=True)
    fields = {"template": find_template("chatml"), "samples": [verified], "reasons": [], "verifier_version": 2}
    edit = checked_record(open_folder(checkpoint_copy), Report(model="m", verdict="verified", **fields))
    assert (edit.hashes, "other tokens" in edit.fault) == ({}, True)
