"""Verifies a template's tools against the weights, and finds the whole template for a verified turn format."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from chatplate.chat.checks.suite import security_findings
from chatplate.chat.formats import DELIMITER
from chatplate.chat.template import Template
from chatplate.errors import InvalidInputError, UnavailableError
from chatplate.report import Origin, ToolsVerdict, ToolTrial
from chatplate.tools.schemas import Tool
from chatplate_workers.runtime.model import LanguageModel
from chatplate_workers.tooldec.decoder import ToolDecoder
from chatplate_workers.tooldec.examiner import Examiner
from chatplate_workers.tooldec.explanation import report_fields
from chatplate_workers.tooldec.signs import opened_reasoning, tool_tokens
from chatplate_workers.tooldec.trial import try_given_tools, writes_tools
from chatplate_workers.tooldec.whole_templates import WholeTemplate, agreeing, catalogued, fetch_references

if TYPE_CHECKING:
    from chatplate.hub.cache import Downloads


def examine_tools(
    model: LanguageModel,
    template: Template,
    origin: Origin,
    *,
    verified: bool = True,
    replaceable: bool = False,
    parents: Sequence[Template] = (),
    published: Sequence[Template] = (),
    yanked: Collection[tuple[str, str]] = (),
    tools: Sequence[Tool] | None = None,
    fetch: bool = True,
    is_on_hub: bool = False,
    cache: "Downloads | None" = None,
) -> dict[str, Any]:
    """The report's fields about tools, and those of the whole template if one takes this one's place.

    `verified` is about its turn format. `fetch` allows asking the Hub for the catalogue's reference repositories.
    """
    has_tools = writes_tools(template.source, model.vocabulary.special_tokens)
    if not (verified or has_tools):
        return {}
    given = served = WholeTemplate(template, origin)
    notes: list[str] = []
    try:
        decoder = ToolDecoder(model, template.source, spares_memory=True)
        examiner = Examiner(decoder, template.source)
        if has_tools:
            examiner.try_one(given, examiner.tester(template.source))
        if replaceable:
            search = _Search(examiner, given, yanked)
            search.try_all(WholeTemplate(one, "parent") for one in parents)
            search.try_all(WholeTemplate(one, "registry") for one in published)
            if fetch:
                search.try_references(cache, is_on_hub)
            served, notes = search.choose(), search.notes
            added, before = (model.vocabulary.shape_of(one.template.source) for one in (served, given))
            if added.default_system_prompt not in ("", before.default_system_prompt):
                notes.append(f"The weights say nothing of its default system prompt: {added.default_system_prompt!r}.")
        fields = report_fields(examiner, served, notes, replaceable=replaceable)
    except InvalidInputError as error:
        failure = {"tools_verdict": ToolsVerdict.INCONCLUSIVE, "tools_reasons": [f"Tools could not be tried. {error}"]}
        return {"tool_trial": ToolTrial(skipped=str(error)), **(failure if has_tools else {})}
    if tools:
        try:
            fields["tool_trial"].cases = try_given_tools(decoder.under(served.template.source), tools)
        except InvalidInputError as error:
            fields["tool_trial"].skipped = str(error)
    if served is not given:
        fields |= {"template": served.template, "template_origin": served.origin, "template_credit": served.credit}
    return fields


class _Search:
    def __init__(self, examiner: Examiner, given: WholeTemplate, yanked: Collection[tuple[str, str]]) -> None:
        self._examiner, self._given = examiner, given
        self._shape = examiner.vocabulary.shape_of(given.template.source)
        self._yanked = {sha256 for _, sha256 in yanked}  # those bytes, under any name
        self._found: list[WholeTemplate] = []
        self.notes: list[str] = []

    @property
    def _keeps_parents(self) -> bool:
        return any(one.whole.origin == "parent" and one.is_verified for one in self._examiner.tried)

    def _usable(self, wholes: Iterable[WholeTemplate]) -> list[WholeTemplate]:
        allowed = (one for one in wholes if one.template.sha256 not in self._yanked and one != self._given)
        return agreeing(self._shape, allowed, self._examiner.vocabulary)

    def try_all(self, wholes: Iterable[WholeTemplate]) -> None:
        if not self._keeps_parents:
            words = ("tool", *(self._examiner.thought or ()))  # spares rendering the plain ones
            found = self._usable(one for one in wholes if any(word in one.template.source for word in words))
            self._examiner.try_all(found)
            self._found += found

    def try_references(self, cache: "Downloads | None", is_on_hub: bool) -> None:
        """Tries the vendors' templates from the Hub, but only for a model that shows signs of tools or reasoning."""
        examiner = self._examiner
        has_signs = examiner.is_tool_trained or examiner.thought or tool_tokens(examiner.vocabulary)
        if has_signs and not self._keeps_parents:
            fetched = fetch_references(self._shape, self._examiner.vocabulary, cache)
            self.try_all(one for one in fetched.values() if isinstance(one, WholeTemplate))
            missing = {name: one for name, one in fetched.items() if not isinstance(one, WholeTemplate)}
            if missing and examiner.is_tool_trained and not any(one.is_verified for one in examiner.tried):
                for error in missing.values():
                    if isinstance(error, UnavailableError) and is_on_hub:
                        raise error  # an outage must not leave a plain template; a folder may well be used offline
                self.notes.append(f"No template could be fetched from {', '.join(missing)}.")

    def choose(self) -> WholeTemplate:
        examiner, given = self._examiner, self._given
        if confirmed := [one for one in examiner.tried if one.is_verified]:
            best = max(confirmed, key=lambda one: (self._fits_reasoning(one.whole), one.odds))
            # The same bytes in the registry were tried earlier, and have a name and a version there.
            return next(one.whole for one in confirmed if one.whole.template.source == best.whole.template.source)
        # A parent's tools are kept unless the weights refute them. Nothing vouches for those of any other.
        if own := next((one for one in examiner.tried if one.whole is given), None):
            is_kept = given.origin == "parent" and own.decision.verdict != ToolsVerdict.MISMATCH
            return given if is_kept else next(iter(self._usable(catalogued())), given)
        if examiner.thought and not examiner.is_tool_trained and not self._fits_reasoning(given):
            for whole in filter(self._fits_reasoning, self._found):
                if not security_findings(whole.template.source):
                    self.notes.append(f"The model opens its replies with {examiner.thought[0]}, as this template has.")
                    return whole
        return given

    def _fits_reasoning(self, whole: WholeTemplate) -> bool:
        source, thought = whole.template.source, self._examiner.thought
        return thought[1] in source if thought else not any(map(opened_reasoning, DELIMITER.findall(source)))
