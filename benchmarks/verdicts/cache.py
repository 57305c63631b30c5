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
from chatplate_workers.verify import generation, search, verdict
from chatplate_workers.verify.alignment import WeightDelta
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
            new = [one for one in group if (kind, one.key) not in known]
            if new:
                known.update(zip([(kind, one.key) for one in new], function(first, new, *rest), strict=True))
            return [known[kind, one.key] for one in group]

        return remembered

    def whole(function, key):
        def remembered(*arguments):
            if key(*arguments) not in known:
                known[key(*arguments)] = function(*arguments)
            return known[key(*arguments)]

        return remembered

    def screen(model, group, delta):
        """A screen with a base holds all that one without it does."""
        is_known = all(("screen with a base", one.key) in known for one in group)
        return screens(model, group, delta, "screen with a base" if delta or is_known else "screen")

    packed, plain_extract = cache(lambda: PackedWeights(model)), search.extract

    def extract(model, user):
        with packed().in_use():  # the same results, twice as fast
            return plain_extract(model, user)

    def generate_under(model, candidate):
        with packed().in_use():
            return generation.generate_under(model, candidate)

    plain_align = WeightDelta.align
    plain_screen, tokens = (
        search.screen,
        tuple(sorted(model.vocabulary.control_text([one]) for one in model.vocabulary.control_ids)),
    )
    screens = for_each_candidate(
        lambda model, group, delta, _: plain_screen(model, group, delta), lambda *given: given[-1]
    )
    replacements = [
        (vocabulary, "shape_of", lambda source, tokens, **_: _shape(source, tuple(tokens.items()))),
        (search, "screen", screen),
        (search, "measure_likelihoods", for_each_candidate(search.measure_likelihoods, lambda one: one is model)),
        (search, "measure_first_tokens", for_each_candidate(search.measure_first_tokens, lambda _: "first token")),
        (search, "extract", whole(extract, lambda _, user: ("extract", user, tokens))),
        (
            verdict,
            "generate_under",
            whole(generate_under, lambda _, one: ("generate", one.key, one.system_prompt, tokens)),
        ),
        (search, "Targets", lambda model, reference: cache(lambda: Targets(model, reference))),
        (
            WeightDelta,
            "align",
            for_each_candidate(
                lambda delta, group, targets: plain_align(delta, group, targets()), lambda *_: "alignment"
            ),
        ),
        (WeightDelta, "token_scores", property(whole(WeightDelta.token_scores.func, lambda _: "token scores"))),
    ]
    with ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(patch.object(*replacement))
        yield
    file.write_bytes(pickle.dumps(known))
