"""Measures the tuning fine-tunes and the real models under every condition, as input for the fit.

python -m benchmarks.verdicts.collect [--with-base] [PATTERN...]     (only the checkpoints whose name matches)
"""

import pickle
import sys
import time
from dataclasses import dataclass
from fnmatch import fnmatch

from benchmarks import CACHE
from benchmarks.verdicts import training
from benchmarks.verdicts.cache import remembering
from benchmarks.verdicts.checkpoints import Checkpoint, fine_tunes, real_models
from benchmarks.verdicts.conditions import Condition, conditions, staged
from benchmarks.verdicts.grading import Grade, Grader
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_base, load_model
from chatplate_workers.verify.candidates import Candidate, gather
from chatplate_workers.verify.delta import WeightDelta
from chatplate_workers.verify.measurement import Measurement
from chatplate_workers.verify.metadata import read_metadata
from chatplate_workers.verify.search import Search

FOLDER = CACHE / "cases"


@dataclass
class Case:
    checkpoint: Checkpoint
    condition: Condition
    measured: dict[Candidate, Measurement]
    grades: dict[Candidate, Grade]


def collect(checkpoint: Checkpoint, *, only_with_base: bool = False) -> list[Case]:
    model = load_model(open_folder(checkpoint.folder()))
    grader, delta, cases = Grader(checkpoint, model.vocabulary), None, []
    if checkpoint.base:
        delta = WeightDelta(model, load_base(open_folder(training.base_folder(checkpoint.base)), model))
    with remembering(checkpoint.weights, model):
        grades = {}
        for condition in (one for one in conditions(checkpoint) if one.has_base or not only_with_base):
            with staged(checkpoint, condition, model.vocabulary.special_tokens) as (opened, options):
                pool = gather(model.vocabulary, read_metadata(opened, options), [])
            search = Search(model, pool, delta if condition.has_base else None)
            search.run(options.progress)
            grades |= {one.key: grader.grade(one.template) for one in search.measured if one.key not in grades}
            graded = {one: grades[one.key] for one in search.measured}
            cases.append(Case(checkpoint, condition, search.measured, graded))
    return cases


def main() -> None:
    from benchmarks.verdicts.collect import collect  # so that the pickles do not name __main__

    FOLDER.mkdir(exist_ok=True, parents=True)
    only_with_base, patterns = "--with-base" in sys.argv, [one for one in sys.argv[1:] if one != "--with-base"]
    for checkpoint in (*fine_tunes("tuning"), *real_models()):
        if any(fnmatch(checkpoint.name, pattern) for pattern in patterns or ["*"]) and (
            checkpoint.base or not only_with_base
        ):
            start = time.process_time()
            (FOLDER / f"{checkpoint.name}.pickle").write_bytes(
                pickle.dumps(collect(checkpoint, only_with_base=only_with_base))
            )
            print(f"{checkpoint.name}: {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
