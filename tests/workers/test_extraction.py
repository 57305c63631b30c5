"""Extraction, from models that are made to write what we choose."""

from types import SimpleNamespace

from chatplate.chat.catalogue import find_template
from chatplate.chat.formats import ChatFormat
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.vocabulary import Vocabulary
from chatplate_workers.verify import extraction, search
from chatplate_workers.verify.candidates import Pool, make_candidate
from tests.support import tiny


def test_a_users_header_is_found_from_the_mark_that_opens_the_replys(monkeypatch):
    def continuation(text):
        if text == "<":
            return "Request>"
        if "<Output>" in text:
            return tiny.EOS
        return "\n<Output>" if text.startswith("<Request>") else "\n<" if text.endswith("?") else ""

    monkeypatch.setattr(extraction, "_continue", lambda _, groups, **__: [continuation(one[0]) for one in groups])
    model = SimpleNamespace(vocabulary=Vocabulary(tiny.make_tokenizer()))
    found = [(one.user, one.assistant) for one in extraction.extract(model, "User: ", [])]
    assert (("<Request>", "\n"), ("<Output>", "{eos}")) in found


def test_a_system_turn_that_the_model_writes_out_is_no_part_of_the_users_header(tiny_chatml, monkeypatch):
    written = ChatFormat(name="", user=(f"[sys]{tiny.EOS}\n[ask]", "\n"), assistant=("[say]", "{eos}"))
    monkeypatch.setattr(search, "extract", lambda *_: [written])
    found = search.Search(load_model(open_folder(tiny_chatml)), Pool())
    guess = make_candidate(find_template("chatml"), "given", Vocabulary(tiny.make_tokenizer()))
    assert [one.delimiters.first_user for one in found._extracted(guess)] == ["[ask]"]


def test_a_model_that_repeats_itself_is_stopped_early(tiny_chatml):
    model, passes = load_model(open_folder(tiny_chatml)), []
    [newline] = model.vocabulary.encode("\n")

    def always_a_newline(_, __, logits):
        passes.append(logits)
        logits[..., newline] += 1000

    model.network.get_output_embeddings().register_forward_hook(always_a_newline)
    assert extraction._continue(model, [["What is two?"]]) == ["\n\n"]
    assert len(passes) < extraction.MAX_TOKENS / 2
