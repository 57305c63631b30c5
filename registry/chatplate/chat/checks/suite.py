"""Runs every check on one template."""

from collections.abc import Callable, Iterable

from chatplate.chat.checks import (
    characters,
    content_forms,
    continuations,
    format_match,
    generation_prompt,
    hidden,
    misspellings,
    portability,
    probes,
    roles,
    tool_use,
    training,
    turns,
    vocabulary,
    whitespace,
)
from chatplate.chat.checks.findings import Capabilities, CheckResult, Finding, Severity, Support, by_severity
from chatplate.chat.checks.prober import LimitPassedError, Prober
from chatplate.chat.tokens import TokenTable
from chatplate.errors import TemplateError, TemplateLimitError

_DELIMITER_FAULTS = {"control_token_not_in_vocab", "end_of_turn_missing"}
# Warnings that follow from those errors, and whose remedies would mislead.
_CONSEQUENCES = {(code, Severity.WARNING) for code in ("eos_mismatch", "wrong_format_for_model")}
_SECURITY_CHECKS = (characters.check_characters, hidden.check_hidden_text, hidden.check_escapes)
_CHECKS = (
    roles.check_plain_chats,
    roles.check_texts,
    roles.check_unusual_texts,
    roles.check_switches,
    roles.check_quoted_delimiters,
    generation_prompt.check_generation_prompt,
    turns.check_end_of_turn,
    turns.check_other_turns,
    continuations.check_continuations,
    continuations.check_thinking_switch,
    whitespace.check_whitespace,
    vocabulary.check_bos,
    vocabulary.check_added_eos,
    misspellings.check_spelling,
    vocabulary.check_control_tokens,
    vocabulary.check_tokenization,
    vocabulary.check_embeddings,
    vocabulary.check_stop,
    format_match.check_format,
    content_forms.check_parts,
    content_forms.check_null_content,
    content_forms.check_empty_calls,
    content_forms.check_escaping,
    tool_use.check_definitions,
    tool_use.check_calls,
    tool_use.check_parameter_names,
    tool_use.check_results,
    tool_use.check_arguments,
    training.check_loss_mask,
    training.check_prefix,
    training.check_prefill,
    training.check_date,
    *_SECURITY_CHECKS,
    portability.check_line_ends,
    portability.check_shadowing,
    portability.check_engines,
)


def check_template(source: str, tokenizer: TokenTable | None = None) -> CheckResult:
    """Checks a template's Jinja source. The result has one finding for each code, the most severe first."""
    return _run(_CHECKS, source, tokenizer)


def security_findings(source: str) -> list[Finding]:
    """The errors that bar a template from being verified, served, locked or written. It skips the other checks."""
    return _run(_SECURITY_CHECKS, source, None).security_findings


def _run(
    checks: Iterable[Callable[[Prober], Iterable[Finding]]], source: str, tokenizer: TokenTable | None
) -> CheckResult:
    findings: list[Finding] = []
    result = CheckResult(findings=[])
    try:
        prober = Prober(source, tokenizer)
        result.capabilities, result.stop_tokens = _capabilities(prober), format_match.stop_tokens(prober)
        if match := format_match.best_match(prober):
            result.format, result.nearest_format = (
                (match.format.name, None) if match.is_exact else (None, match.nearest)
            )
        for check in checks:
            findings += check(prober)
    except LimitPassedError as passed:
        findings.append(passed.finding)
    except TemplateError as error:
        code = "template_limit" if isinstance(error, TemplateLimitError) else "syntax_error"
        remedy = "Fix this first: until then, no more can be checked."
        findings.append(Finding(code=code, severity=Severity.ERROR, message=str(error), remedy=remedy, line=error.line))
    by_code: dict[str, Finding] = {}
    for finding in by_severity(findings):
        by_code.setdefault(finding.code, finding)
    result.findings = list(by_code.values())
    if any(error.code in _DELIMITER_FAULTS for error in result.errors):
        result.findings = [one for one in result.findings if (one.code, one.severity) not in _CONSEQUENCES]
    return result


def _capabilities(prober: Prober) -> Capabilities:
    def unless(is_lacking: object, support: Support = "yes") -> Support:
        return "no" if is_lacking else support

    parts = (probes.PARTS, probes.QUESTION, probes.FOLLOW_UP)
    tools = prober.support(probes.CALL_RESULT, probes.PURPOSE, probes.PORT, probes.RESULT)
    pairs = [(probes.EXCHANGE, probes.SECOND_PROMPT), (probes.NO_PROMPT, probes.EXCHANGE), *probes.THOUGHTS]
    is_stable = prober.text(probes.SECOND_PROMPT) and all(training.is_prefix(prober, *pair) for pair in pairs)
    return Capabilities(
        system_role=prober.support(probes.SYSTEM, probes.RULE),
        tools=tools,
        parallel_calls=prober.support(probes.PARALLEL, probes.PORT, probes.OTHER_PORT),
        content_parts=unless(content_forms.parts_fault(prober, *parts), prober.support(*parts)),
        reasoning=prober.support(probes.THOUGHTS[1][0], probes.THOUGHT),
        prefill=prober.support(probes.PREFILL, probes.ANSWER),
        stable_prefix=unless(not is_stable),
        loss_mask=unless(not prober.output(probes.EXCHANGE).spans),
    )
