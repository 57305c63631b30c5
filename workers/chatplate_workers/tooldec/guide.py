"""Everything that ToolDec knows of a tokenizer and its template, with no model: prompts, matchers and parsing."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache

import llguidance.hf
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chatplate.chat.template import sha256_of
from chatplate.errors import InvalidInputError, TemplateError, summarize
from chatplate.tools.calls import Completion
from chatplate.tools.grammar.reply import ReplyRules, no_grammar, reply_grammar
from chatplate.tools.grammar.schema_forms import unenforced_keywords
from chatplate.tools.parse import read_reply
from chatplate.tools.prompting import ToolPrompts
from chatplate.tools.requests import ToolRequest
from chatplate.tools.schemas import Tool
from chatplate_workers.runtime.stops import Stop, find_stop
from chatplate_workers.runtime.vocabulary import Vocabulary

KEPT_MATCHERS = 32
# The defaults suit one schema, and a set may have 2,000 tools.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000, initial_lexer_fuel=50_000_000, step_lexer_fuel=5_000_000, step_max_items=500_000,
    max_grammar_size=5_000_000, verbose_errors=False,
)  # fmt: skip


@lru_cache(maxsize=2)  # each takes up to a second to make, and a verification has a guide for each template
def _llguidance_tokenizer(vocabulary: Vocabulary, size: int, stop_ids: frozenset[int]) -> LLTokenizer:
    return llguidance.hf.from_tokenizer(vocabulary.tokenizer, n_vocab=size, eos_token=sorted(stop_ids) or None)


class Guide:
    def __init__(
        self, vocabulary: Vocabulary, template: str, eos_ids: Collection[int], size: int = 0, *, native: bool = True
    ) -> None:
        self.vocabulary = vocabulary
        in_parts = vocabulary.reads_only_parts(template)
        self.prompts = ToolPrompts(template, vocabulary.special_tokens, native=native, in_parts=in_parts)
        self.call_format = self.prompts.call_format
        self._size = max(size, len(vocabulary.tokenizer))
        self._matchers: dict[tuple[str, ReplyRules], LLMatcher] = {}
        try:
            stop = find_stop(vocabulary.shape_of(template), vocabulary)
        except TemplateError:
            if not self.prompts.is_native:  # else it is one of those that render only with tools
                raise
            stop = Stop("", None, 0)
        end = vocabulary.encode(self.call_format.end)
        is_token = len(end) == 1 and end[0] in vocabulary.control_ids
        self.stop_ids = frozenset({*eos_ids, *end[:is_token], *([] if stop.token_id is None else [stop.token_id])})
        self.stop_texts = [
            text for text in (stop.text * (stop.token_id is None), self.call_format.end * (not is_token)) if text
        ]

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return _llguidance_tokenizer(self.vocabulary, self._size, self.stop_ids)

    @cached_property
    def _control_tokens(self) -> dict[str, int]:
        special = filter(self.tokenizer.is_special_token, sorted(self.vocabulary.control_ids))
        return {self.vocabulary.decode([token]): token for token in special}

    @cached_property
    def value_endings(self) -> list[int]:
        """The first token of what follows a number, before another argument."""
        pairs = self.call_format.pairs
        text = pairs.other[1] + pairs.joiner if pairs else self.call_format.notation.item_separator
        return self.vocabulary.encode("1" + text)[len(self.vocabulary.encode("1")) :][:1]

    def matcher(self, request: ToolRequest, prompt: str) -> LLMatcher | None:
        """A fresh llguidance matcher for one reply, or None when no tool is on offer."""
        if not request.offered:
            return None
        rules = ReplyRules.of(request, self.prompts, prompt, self._control_tokens)
        key = (json.dumps([(tool.name, tool.parameters) for tool in request.offered]), rules)
        if key not in self._matchers:
            if len(self._matchers) == KEPT_MATCHERS:
                del self._matchers[next(iter(self._matchers))]
            self._matchers[key] = self._compile(request.offered, rules)
        return self._matchers[key].deep_copy()

    def _compile(self, tools: Sequence[Tool], rules: ReplyRules) -> LLMatcher:
        grammar = reply_grammar(tools, self.call_format, rules, self._control_tokens, self.stop_ids)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            for half in (tools[: len(tools) // 2], tools[len(tools) // 2 :]) if len(tools) > 1 else ():
                self._compile(half, rules)  # to name the tool at fault
            raise no_grammar(
                tools[0].name if len(tools) == 1 else "these tools", summarize(ValueError(matcher.get_error()))
            )
        return matcher

    def read(self, request: ToolRequest, prompt: str, text: str, *, finished: bool) -> Completion:
        """Parses a reply, given without its stop token, and gives each call an id."""
        in_reasoning = self.call_format.is_reasoning_after(prompt)
        completion = read_reply(text, request.offered, self.call_format, finished=finished, in_reasoning=in_reasoning)
        called = {call.name for call in completion.tool_calls}
        tools = [tool for tool in request.offered if tool.name in called or (completion.error and tool.name in text)]
        completion.unenforced = sorted({key for tool in tools for key in unenforced_keywords(tool, self.call_format)})
        completion.text = text
        for index, call in enumerate(completion.tool_calls):
            # Nine letters and digits, as Mistral's templates insist. A later turn has another prompt, so other ids.
            call.id = sha256_of(f"{index}{prompt}{text}")[:9]
        return completion


def advance(matcher: LLMatcher, tokens: list[int]) -> list[int]:
    if tokens:
        matcher.consume_tokens(tokens)
    if matcher.is_error():
        cause = summarize(ValueError(matcher.get_error()))
        raise InvalidInputError(f"The grammar failed: {cause}. Simplify the tools' schemas.", code="invalid_tools")
    return tokens
