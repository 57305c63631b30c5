"""How often `infer` is right, on fine-tunes whose format is known and on real models.

python -m benchmarks.identification [--half tuning|reporting] [--only TEXT] [--conditions base,card,...]
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from benchmarks.finetunes import MADE_UP, REPORTING, TUNING, Recipe, build
from chatplate.chat.catalogue import formats
from chatplate.chat.shape import shape_of
from chatplate.hub.checkpoint import open_folder
from chatplate_workers.runtime.loading import load_model
from chatplate_workers.runtime.model import Query
from chatplate_workers.verify import candidates, examination, pipeline
from chatplate_workers.verify.clues import Options
from chatplate_workers.verify.conversations import PROBES, chat
from chatplate_workers.verify.imprint import Imprint
from chatplate_workers.verify.layout import lay_out

CONDITIONS = ("base", "card", "lying-card", "weights", "always-chatml", "reply-likelihood")


def kind_of(recipe: Recipe) -> str:
    if recipe.format is None:
        return "plain prose"
    loss = "replies" if recipe.replies_only else "all tokens"
    return f"{'made-up' if recipe.format in MADE_UP else 'catalogued'}, {loss}"


def grade(recipe: Recipe, source: str | None, tokens: dict[str, str], *, from_parent: bool = False) -> str:
    """`exact`; `right` if only a preamble or an unseen second turn differs; `wrong`; or `none`."""
    if source is None:
        return "none"
    if recipe.format is None:
        return "wrong"
    truth = {**formats(), **MADE_UP}[recipe.format]
    found, trained, bare = (
        shape_of(text, tokens) for text in (source, truth.template().source, truth.without_preamble().template().source)
    )
    if (found.opening, found.header, found.between) == (trained.opening, trained.header, trained.between):
        return "exact"
    same_turns = found.header == trained.header and (
        found.between == trained.between if recipe.exchanges > 1 else found.closing.rstrip() == trained.closing.rstrip()
    )
    return "right" if same_turns and (found.opening in (trained.opening, bare.opening) or from_parent) else "wrong"


def card_for(recipe: Recipe, format_name: str, tokens: dict[str, str]) -> str:
    shape = shape_of({**formats(), **MADE_UP}[format_name].template().source, tokens)
    prompt = f"{shape.opening}{{prompt}}{shape.prompt_header.rstrip()}"
    return f"---\nbase_model: {recipe.base}\n---\n## Prompt format\n\n```\n{prompt}\n```\n"


def best_reply_likelihood(model) -> str:
    pool = candidates.distinct(candidates.from_catalogue(model.vocabulary))
    layouts = [lay_out(model.vocabulary, one.template.source, chat(*PROBES[0][:2])) for one in pool]
    queries = [Query(one.ids[: one.gaps[2].start], range(one.gaps[1].stop, one.gaps[2].start)) for one in layouts]
    scores = [sum(prediction.log_probs.values()) for prediction in model.predict(queries)]
    return pool[scores.index(max(scores))].template.source


def remember_predictions(model, known: dict) -> None:
    """The conditions ask one model much the same questions."""
    predict = model.predict

    def remembering(queries, sensor=None):
        keys = [(tuple(query.ids), tuple(query.positions)) for query in queries]
        pairs = zip(keys, queries, strict=True)
        new = {
            key: query for key, query in pairs if not key[1] or key not in known or (sensor and not known[key].sensed)
        }
        known.update(zip(new, predict(list(new.values()), sensor), strict=True))
        return [known[key] for key in keys]

    model.predict = remembering
    imprints = []  # every condition has the same base

    def remembered(*models):
        imprints.extend([] if imprints else [Imprint(*models)])
        return imprints[0]

    examination.Imprint = remembered


def run(recipe: Recipe, conditions: list[str], known: dict):
    folder = build(recipe)
    model = load_model(open_folder(folder))
    remember_predictions(model, known)
    tokens = model.vocabulary.special_tokens
    lie = "vicuna" if "alpaca" in (recipe.format or "") and recipe.format not in MADE_UP else "alpaca"
    for condition in conditions:
        if condition in ("always-chatml", "reply-likelihood"):
            source = formats()["chatml"].template().source if "chatml" in condition else best_reply_likelihood(model)
            yield condition, "guess", grade(recipe, source, tokens), None
        elif condition != "card" or recipe.format in formats():
            with tempfile.TemporaryDirectory() as copy:
                for file in folder.iterdir():
                    Path(copy, file.name).symlink_to(file)
                if "card" in condition:
                    card = card_for(recipe, recipe.format if condition == "card" else lie, tokens)
                    Path(copy, "README.md").write_text(card)
                base = recipe.base if condition == "base" else None
                options = Options(weights_only="card" not in condition, base=base, tool_trial=False)
                report = pipeline.infer(open_folder(Path(copy)), options, model=model)
            source = report.template and report.template.source
            result = grade(recipe, source, tokens, from_parent=report.template_origin == "parent")
            yield condition, report.verdict, result, report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["tuning", "reporting"], default="reporting")
    parser.add_argument("--only", default="", help="run the fine-tunes whose name has this text")
    parser.add_argument("--conditions", default=",".join(CONDITIONS))
    arguments = parser.parse_args()
    disable_progress_bars()
    totals = defaultdict(Counter)
    for recipe in TUNING if arguments.half == "tuning" else REPORTING:
        if arguments.only in recipe.name:
            for condition, verdict, result, report in run(recipe, arguments.conditions.split(","), {}):
                detail = report and (report.template.name if report.template else report.reasons[0][:90])
                print(json.dumps([recipe.name, condition, verdict, result, detail]), flush=True)
                totals[condition, kind_of(recipe)][verdict if result == "none" else result] += 1
    for (condition, kind), counts in sorted(totals.items()):
        print(f"{condition:17} {kind:23}", ", ".join(f"{count} {result}" for result, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
