"""`infer` beside the plain way: score and generate for each candidate, one conversation at a time.

python -m benchmarks.speed [MODEL...]

Both use one loaded model and the same rules to reach a verdict, and neither runs the tool trial.
"""

import sys
from collections.abc import Iterable
from functools import partial

import torch

from benchmarks import SMOL_CHAT
from benchmarks.timing import timed
from chatplate.chat.catalogue import formats
from chatplate.hub.checkpoint import open_checkpoint
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.verify import candidates, fits
from chatplate_workers.verify.conversations import FREE_CHATS
from chatplate_workers.verify.generation import write_replies
from chatplate_workers.verify.identify import identify
from chatplate_workers.verify.scorer import Scorer


class OneAtATime(LanguageModel):
    def predict(self, queries, sensor=None):
        return [LanguageModel.predict(self, [query], sensor)[0] for query in queries]

    def generate(self, prompts, is_done, limit, steer=None):
        if steer:  # dictation needs its conversations in step
            return super().generate(prompts, is_done, limit, steer)
        return [
            LanguageModel.generate(self, [prompt], lambda _, written, row=row: is_done(row, written), limit)[0]
            for row, prompt in enumerate(prompts)
        ]


class Unpruned(Scorer):
    def _screen(self):
        measured = [fit for candidate in self.candidates for fit in fits.measure(self.model, [candidate])]
        for fit in measured:
            write_replies(self.model, fit.candidate, FREE_CHATS, None)
        self._fits = {fit.candidate: fit for fit in measured}
        return measured


def load(model: object) -> LanguageModel:
    return load_model(open_checkpoint(str(model)))


def verdict_on(model: LanguageModel, names: Iterable[str], *, plainly: bool) -> str:
    model = OneAtATime(model.network, model.vocabulary) if plainly else model
    pool = candidates.distinct(candidates.from_format(formats()[name], "catalogue", model.vocabulary) for name in names)
    finding = identify((Unpruned if plainly else Scorer)(model, pool, None), lambda *_: None, parents_compared=False)
    return f"{finding.verdict} {finding.winner.candidate.name if finding.winner else ''}".strip()


def main() -> None:
    for name in sys.argv[1:] or [SMOL_CHAT]:
        model = load(name)
        (ours, our_verdict), (plain, plain_verdict) = (
            timed(partial(verdict_on, model, formats(), plainly=plainly)) for plainly in (False, True)
        )
        print(
            f"{name} on {model.device}, {torch.get_num_threads()} threads: {ours.seconds:.1f} s ({our_verdict}) "
            f"against {plain.seconds:.1f} s ({plain_verdict}): {plain.seconds / ours.seconds:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
