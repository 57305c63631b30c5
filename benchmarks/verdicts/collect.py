"""Measures the tuning fine-tunes and the real models under each kind of card, as input for the fit.

python -m benchmarks.verdicts.collect [PATTERN...]     (only the names that match)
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
from chatplate_workers.verify.delta_search import DeltaSearch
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


def collect(checkpoint: Checkpoint) -> list[Case]:
    model = load_model(open_folder(checkpoint.folder()))
    grader, grades, cases = Grader(checkpoint, model.vocabulary), {}, []
    delta = checkpoint.base and WeightDelta(model, load_base(open_folder(training.base_folder(checkpoint.base)), model))
    with remembering(checkpoint.weights, model):
        for condition in conditions(checkpoint):
            with staged(checkpoint, condition, model.vocabulary.special_tokens) as (opened, options):
                pool = gather(model.vocabulary, read_metadata(opened, options), [])
            search = DeltaSearch(model, pool, delta) if condition.has_base else Search(model, pool)
            search.run(options.progress)
            grades |= {one.key: grader.grade(one.template) for one in search.measured if one.key not in grades}
            graded = {one: grades[one.key] for one in search.measured}
            cases.append(Case(checkpoint, condition, search.measured, graded))
    return cases


def main(*patterns: str) -> None:
    from benchmarks.verdicts.collect import collect  # so that the pickles do not name __main__

    FOLDER.mkdir(exist_ok=True, parents=True)
    for checkpoint in (*fine_tunes("tuning"), *real_models()):
        if any(fnmatch(checkpoint.name, pattern) for pattern in patterns or ["*"]):
            start, cases = time.process_time(), collect(checkpoint)
            (FOLDER / f"{checkpoint.name}.pickle").write_bytes(pickle.dumps(cases))
            print(f"{checkpoint.name}: {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
