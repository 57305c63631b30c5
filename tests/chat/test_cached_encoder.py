import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from chatplate.chat import cached_encoder
from chatplate.chat.cached_encoder import CachedEncoder
from chatplate.chat.sandbox import Output
from chatplate.chat.tokens import TokenTable

FIRST = "<|im_start|>user\nHi there<|im_end|>\n"
PIECES = [
    "<|im_start|>",
    "<|im_end|>",
    "<",
    "Hi",
    "there",
    "a",
    "'s",
    "12",
    "é",
    "你",
    "😀",
    ".",
    ",",
    "(",
    "_",
    " ",
    " ",
    "\n",
    "\t",
]


def trained(*, split, added=(), legacy=False):
    """Like SentencePiece's: a text's start is given a space."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=split)
    corpus = ["Hi there a. Hi  there's 12 é\n", " ".join(PIECES)] * 5
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    if legacy:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([*PIECES[:2], *added])
    return tokenizer


KINDS = {
    "metaspace": lambda: trained(split=True),
    "prepending": lambda: trained(split=True, legacy=True),
    "tokens that join words": lambda: trained(split=False),
    "tokens that strip": lambda: trained(split=True, added=[AddedToken(PIECES[1], lstrip=True, rstrip=True)]),
    "a word as a token": lambda: trained(split=True, legacy=True, added=["12"]),
}


@pytest.fixture(scope="module", params=["byte-level", *KINDS])
def tokenizer(request):
    if request.param == "byte-level":
        return Tokenizer.from_file(str(request.getfixturevalue("real_chat") / "tokenizer.json"))
    return KINDS[request.param]()


def test_ids_and_masks_are_the_tokenizers_own(tokenizer, monkeypatch):
    monkeypatch.setattr(cached_encoder, "MAX_CACHED_CHARS", 300)
    encoder, table = CachedEncoder(tokenizer), TokenTable("", load_encoder=lambda: tokenizer)
    encoder.encode([FIRST])

    @given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.sets(st.integers(0, 60), max_size=4))
    def compare(text, places):
        places = sorted(place for place in places if place <= len(text))
        spans = list(zip(places[::2], places[1::2], strict=False))
        [encoded], [expected] = encoder.encode([text]), table.encode([Output(text, spans)])
        assert encoded.ids == expected["input_ids"]
        in_loss = [place for place, is_in in enumerate(expected["assistant_masks"]) if is_in]
        assert [place for tokens in encoded.token_ranges(spans) for place in tokens] == in_loss

    compare()


def test_a_word_is_tokenized_once():
    tokenizer, asked = trained(split=True), []

    class Counting:
        def __getattr__(self, name):
            return getattr(tokenizer, name)

        def encode_batch(self, texts, **options):
            asked.extend(texts)
            return tokenizer.encode_batch(texts, **options)

    encoder = CachedEncoder(Counting())
    encoder.encode([FIRST])
    asked.clear()
    encoder.encode([FIRST.replace("Hi", "Hi new new")] * 3)
    assert asked == ["a new"]
