"""Keeps each measurement of a checkpoint on disk, so that running the verifier on it again takes seconds.

Delete the folder `measurements` in the cache after changing how anything is measured.
"""

import pickle
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from benchmarks import CACHE
from chatplate.chat.shape import shape_of
from chatplate_workers.runtime import vocabulary
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.runtime.packed_weights import PackedWeights
from chatplate_workers.verify import delta_search, likelihood, search, variance, verdict
from chatplate_workers.verify.alignment import measure_alignments
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.extraction import extract
from chatplate_workers.verify.generation import generate_under
from chatplate_workers.verify.role_words import score_words
from chatplate_workers.verify.targets import Targets

FOLDER = CACHE / "measurements"


@cache
def _shape(source, tokens):
    return shape_of(source, dict(tokens))


@contextmanager
def remembering(name: str, model: LanguageModel):
    FOLDER.mkdir(exist_ok=True, parents=True)
    file = FOLDER / f"{name}.pickle"
    known = pickle.loads(file.read_bytes()) if file.exists() else {}

    def for_each_candidate(function, label):
        def remembered(first, group, *rest):
            kind = label(first, *rest)
            keys = [(kind, getattr(one, "key", one)) for one in group]
            if new := {key: one for key, one in zip(keys, group, strict=True) if key not in known}:
                known.update(zip(new, function(first, list(new.values()), *rest), strict=True))
            return [known[key] for key in keys]

        return remembered

    def whole(function, key):
        def remembered(*arguments):
            if key(*arguments) not in known:
                known[key(*arguments)] = function(*arguments)
            return known[key(*arguments)]

        return remembered

    packed = cache(lambda: PackedWeights(model))

    def with_packed_weights(function):
        def run(*arguments):
            with packed().in_use():  # the same results, twice as fast
                return function(*arguments)

        return run

    # The targets are made only if something has to be measured.
    def align(delta, group, targets):
        return measure_alignments(delta, group, targets())

    def score(delta, parts, targets, text):
        return score_words(delta, parts, targets(), text)

    tokens = tuple(sorted(model.vocabulary.control_text([one]) for one in model.vocabulary.control_ids))
    replacements = {
        "shape_of": lambda source, tokens, **_: _shape(source, tuple(tokens.items())),
        "screen": for_each_candidate(search.screen, lambda _: "header"),
        "score_exchange": for_each_candidate(likelihood.score_exchange, lambda one, texts: (one is model, texts)),
        "measure_first_tokens": for_each_candidate(search.measure_first_tokens, lambda _: "first token"),
        "measure_variances": for_each_candidate(variance.measure_variances, lambda _, chats: ("variance", len(chats))),
        "measure_alignments": for_each_candidate(align, lambda *_: "cosines"),
        "score_words": whole(score, lambda _, parts, __, text: (parts, text)),
        "extract": whole(with_packed_weights(extract), lambda _, user, starts: ("extract", user, tokens, *starts)),
        "generate_under": whole(
            with_packed_weights(generate_under), lambda _, one: ("generate", one.key, one.system_prompt, tokens)
        ),
        "Targets": lambda model, reference: cache(lambda: Targets(model, reference)),
        "token_scores": property(whole(WeightDelta.token_scores.func, lambda _: "scores of tokens")),
    }
    with ExitStack() as patches:
        for owner in (vocabulary, likelihood, search, delta_search, variance, verdict, WeightDelta):
            for name in replacements.keys() & vars(owner).keys():
                patches.enter_context(patch.object(owner, name, replacements[name]))
        yield
    file.write_bytes(pickle.dumps(known))
