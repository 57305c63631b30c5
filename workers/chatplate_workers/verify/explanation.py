"""The evidence in sentences that a model's owner can read."""

import math
from collections.abc import Iterator, Sequence

from chatplate.hub.lineage import Parent
from chatplate_workers.verify.candidates import Candidate
from chatplate_workers.verify.contest import rivals_of
from chatplate_workers.verify.fits import Fit
from chatplate_workers.verify.identify import Finding
from chatplate_workers.verify.marker_tokens import describe_marker_tokens
from chatplate_workers.verify.scorer import Scorer
from chatplate_workers.verify.variants import knows_system_turn

_SOURCES = {
    "given": "the given template",
    "shipped": "the template that it ships",
    "parent": "its parent's template",
    "card": "the format in its card",
    "dictated": "a format that it wrote out itself, and that the catalogue lacks",
}


def headline(candidate: Candidate) -> str:
    return f"The model was trained on {_SOURCES.get(candidate.origin, f'the {candidate.name} format')}."


def weights(scorer: Scorer, finding: Finding) -> Iterator[str]:
    if finding.winner is None:
        endings = [fit for fit in scorer.measured if fit.candidate.stop.token_id is not None]
        if best := max(endings, key=lambda fit: fit.end_of_turn, default=None):
            yield (
                f"After a complete reply it gives {best.candidate.stop.text} a probability of "
                f"{_percent(best.end_of_turn)} at best, under {best.candidate.name}."
            )
        return
    winner, candidate = finding.winner, finding.winner.candidate
    if finding.road == "markers":
        yield from _markers(scorer, winner, rivals_of(scorer, candidate))
    else:
        yield from _imprint(scorer, winner)
    yield f"After a complete reply it gives {candidate.stop.text} a probability of {_percent(winner.end_of_turn)}."
    yield describe_marker_tokens(scorer.model, candidate)
    if finding.generation:
        yield (
            f"Left to write in {len(finding.generation.samples)} chats, second turns included, it answered and "
            f"stopped in {finding.generation.clean} with no leaked marker and no words for the user."
        )


def _markers(scorer: Scorer, winner: Fit, rivals: Sequence[Fit]) -> Iterator[str]:
    text = (
        f"After a question it predicts the markers of {winner.candidate.name}, {winner.candidate.shape.header!r}, "
        f"with a probability of {_percent(winner.header)}."
    )
    if rival := max(rivals, key=lambda fit: fit.header, default=None):
        text += f" The best of {len(rivals)} other formats, {rival.candidate.name}, gets {_percent(rival.header)}."
    yield text
    if scorer.base:
        before = scorer.on_base(winner.candidate)
        knew = f"gives them {_percent(before.header)}" if before else "lacks their tokens"
        yield f"The base model {knew}, so they were learned in this fine-tune."


def _imprint(scorer: Scorer, winner: Fit) -> Iterator[str]:
    candidate = winner.candidate
    yield (
        f"The change from the base model's weights lines up with the markers of {candidate.name} "
        f"{winner.imprint:.1f} times as strongly as with ordinary text."
    )
    rivals = [one for one in scorer.shares if one.markers[:2] != candidate.markers[:2]]
    if candidate in scorer.shares and (rival := max(rivals, key=scorer.shares.__getitem__, default=None)):
        ratio = scorer.shares[rival] / scorer.shares[candidate]
        yield f"The best other format, {rival.name}, explains {ratio:.0%} as much of that change."
    if not winner.writes_whole_turn:
        yield "No control, with a marker's word, case, punctuation or blank space changed, explains it better."


def card(candidates: Sequence[Candidate], winner: Candidate | None) -> Iterator[str]:
    described = [candidate for candidate in candidates if candidate.in_card]
    if winner and any(candidate.markers == winner.markers for candidate in described):
        yield "The card describes the same format."
    elif described:
        verb = "contradict" if winner else "do not confirm"
        yield f"The card describes {described[0].name}, which the weights {verb}."


def lineage(parents: Sequence[Parent]) -> Iterator[str]:
    for parent in parents:
        state = "ships a template, which is a candidate" if parent.template else "offers no template"
        ending = f"could not be opened. {parent.problem}" if parent.problem else f"{state}."
        yield f"It was {parent.relation} from {parent.name}, which {ending}"


def undetermined(scorer: Scorer, finding: Finding, fit: Fit) -> Iterator[str]:
    candidate, vocabulary = fit.candidate, scorer.model.vocabulary
    if not candidate.preamble:
        yield "Whether it was trained with a default system prompt. This template adds none."
    elif not fit.recites_opening:
        yield f"The default system prompt, {candidate.preamble[:300]!r}. The weights do not confirm its words."
    if candidate.origin in ("given", "shipped", "parent", "registry"):
        yield "What this template does with tools, or for particular inputs. Only plain chats were tested."
    if not knows_system_turn(scorer, fit):
        yield "How a system message is written. The weights do not show it."
    if finding.road == "imprint":
        yield "The blank space between markers, and the user's header, which the weights show only faintly."
    if not fit.writes_next_turn:
        yield "What separates a reply from the next question. The model does not predict it."
    starts_with_bos = bool(candidate.bos) and candidate.shape.opening.startswith(candidate.bos)
    if vocabulary.adds_bos:
        follows = "does too" if starts_with_bos else "does not"
        yield f"BOS. The tokenizer adds {candidate.bos}, and this template {follows}."
    elif starts_with_bos and not candidate.shape.between.count(candidate.bos):
        yield f"BOS. This template starts with {candidate.bos}, though the tokenizer adds none."
    if not scorer.base:
        yield "Whether it was later tuned in another format. Only a comparison with its base model shows that."


def _percent(log_probability: float) -> str:
    share = math.exp(log_probability)
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
