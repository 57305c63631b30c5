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
from chatplate_workers.verify import generation, search, variance, verdict
from chatplate_workers.verify.delta import WeightDelta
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

    packed, plain_extract = cache(lambda: PackedWeights(model)), search.extract

    def extract(model, user, starts):
        with packed().in_use():  # the same results, twice as fast
            return plain_extract(model, user, starts)

    def generate_under(model, candidate):
        with packed().in_use():
            return generation.generate_under(model, candidate)

    plain_align, plain_score = search.measure_alignments, search.score_words
    tokens = tuple(sorted(model.vocabulary.control_text([one]) for one in model.vocabulary.control_ids))
    variances = for_each_candidate(variance.measure_variances, lambda _, probes: ("variance", len(probes)))
    replacements = [
        (vocabulary, "shape_of", lambda source, tokens, **_: _shape(source, tuple(tokens.items()))),
        (search, "screen", for_each_candidate(search.screen, lambda _: "header")),
        (search, "measure_likelihoods", for_each_candidate(search.measure_likelihoods, lambda one: one is model)),
        (search, "measure_first_tokens", for_each_candidate(search.measure_first_tokens, lambda _: "first token")),
        (search, "extract", whole(extract, lambda _, user, starts: ("extract", user, tokens, *starts))),
        (
            verdict,
            "generate_under",
            whole(generate_under, lambda _, one: ("generate", one.key, one.system_prompt, tokens)),
        ),
        (search, "Targets", lambda model, reference: cache(lambda: Targets(model, reference))),
        (
            search,
            "measure_alignments",
            for_each_candidate(
                lambda delta, group, targets: plain_align(delta, group, targets()), lambda *_: "cosines"
            ),
        ),
        (
            search,
            "score_words",
            whole(
                lambda delta, parts, targets, text: plain_score(delta, parts, targets(), text),
                lambda _, parts, __, text: (parts, text),
            ),
        ),
        (search, "measure_variances", variances),
        (variance, "measure_variances", variances),
        (WeightDelta, "token_scores", property(whole(WeightDelta.token_scores.func, lambda _: "scores of tokens"))),
    ]
    with ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(patch.object(*replacement))
        yield
    file.write_bytes(pickle.dumps(known))
