"""What must hold for any template: for its roles, continuations, users' data and format."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatplate import render
from chatplate.chat.catalogue import find_template, formats
from chatplate.chat.checks.comparison import compare_prompts
from chatplate.chat.checks.fixes import repair
from chatplate.chat.checks.suite import check_template
from chatplate.chat.formats import DELIMITER
from chatplate.chat.rendering import Chat, render_all
from chatplate.chat.sandbox import outline_of
from chatplate.chat.tokens import TokenTable
from tests.chat.test_checks import ARGUMENTS, END, LOOP, SOUND, TOKENIZER, TOOLS, WORDS, codes, with_fault

CHATML_TOKENS = {"<|endoftext|>": 0, "<|im_start|>": 1, "<|im_end|>": 2}
CHATML_TABLE = TokenTable("test", {"eos_token": "<|im_end|>"}, CHATML_TOKENS, ["<|im_end|>"], knows_all_stops=True)
CHATML = find_template("chatml").source
ONE_LINE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHAT = [{"role": role, "content": f"Said by {role}."} for role in ("system", "user", "assistant", "user", "assistant")]

HEADER = "{{- '<|turn|>assistant\\n' -}}"
THINKS = with_fault(
    (
        WORDS,
        """\
    {%- if turn['role'] == 'assistant' -%}
        {%- set pieces = words.split('</think>') -%}
        {%- set inline = pieces[0].split('<think>')[-1] if pieces[1:] else '' -%}
        {%- set thought = (turn['reasoning_content'] or inline) | trim -%}
        {{- '<think>\\n' ~ thought ~ '\\n</think>\\n' ~ pieces[-1] | trim -}}
    {%- else -%}{{- words -}}{%- endif -%}""",
        HEADER,
        HEADER + "<think>{{ '\\n\\n</think>\\n' if enable_thinking is false else '\\n' }}",
    )
)


def skipping(condition):
    return WORDS, f"{{{{- '' if {condition} else words -}}}}"


def shown_by(source, finding):
    options = finding.example.model_dump(exclude={"prompt", "now", "chat_template_kwargs"})
    variables = TOKENIZER.special_tokens | finding.example.chat_template_kwargs
    return next(render_all(source, [Chat(**options, variables=variables)])).text


@pytest.mark.parametrize(
    ("code", "severity", "edits"),
    [
        ("developer_dropped", "warning", skipping("turn['role'] == 'developer'")),
        ("developer_dropped", "warning", skipping("turn['role'] == 'developer' and not loop.first")),
        ("developer_dropped", "warning", skipping("turn['role'] == 'developer' and tools")),
        ("later_system_dropped", "warning", skipping("turn['role'] == 'system' and loop.index > 2")),
        ("system_dropped", "warning", skipping("turn['role'] == 'system' and not add_generation_prompt")),
        ("system_dropped", "warning", skipping("turn['role'] == 'system' and terse")),
        ("text_dropped", "warning", skipping("turn['role'] == 'assistant' and loop.first")),
        (
            "text_dropped",
            "warning",
            skipping("turn['role'] == 'user' and loop.previtem and loop.previtem.role == 'user'"),
        ),
        ("text_dropped", "error", skipping("turn['role'] == 'user' and loop.last and not add_generation_prompt")),
        ("text_dropped", "warning", (WORDS, "{{- words.split('</think>')[-1] -}}")),
        ("call_text_dropped", "warning", skipping("turn['tool_calls']")),
        ("tool_result_dropped", "error", skipping("turn['role'] == 'tool' and loop.index > 3")),
        ("unknown_role_dropped", "info", skipping("turn['role'] == 'function'")),
        ("text_reordered", "warning", (WORDS, "{{- words * (2 if tools and turn['role'] == 'system' else 1) -}}")),
        ("nonportable_jinja", "warning", (ARGUMENTS, ARGUMENTS + " ~ (given.keys() | join if given is mapping)")),
        (
            "nonportable_jinja",
            "warning",
            (TOOLS, TOOLS + " ~ tools[0].function.get('parameters', {}).get('properties', {}).items() | length"),
        ),
        ("tools_ignored", "warning", (TOOLS, TOOLS + " | replace('The type aboard.', '')")),
        ("unbalanced_delimiters", "warning", (ARGUMENTS, f"'<call>' ~ {ARGUMENTS} ~ ('</call>' if loop.last)")),
        ("generation_prompt_ignored", "error", ("if add_generation_prompt", "if add_generation_prompt and not terse")),
        ("end_of_turn_missing", "warning", (END, "{{- '' if terse and loop.last else '<|end|>' -}}")),
        ("text_dropped", "warning", (LOOP, LOOP + "[-20:]")),
        ("text_dropped", "warning", skipping("turn.role == 'user' and turn in messages[:loop.index0]")),
        ("text_altered", "warning", (WORDS, "{{- words[:2000] -}}")),
        ("text_altered", "warning", (WORDS, "{{- words.replace('\\n\\n', '\\n') -}}")),
        ("template_crashes", "warning", (WORDS, WORDS + "{{ words[0].strip()[:0] if turn.role == 'user' }}")),
        ("template_crashes", "warning", (WORDS, WORDS + "{{ off.text if enable_thinking is false }}")),
        ("role_confused", "warning", ("~ turn['role'] ~", "~ turn['role'].replace('developer', 'assistant') ~")),
        ("unbalanced_delimiters", "warning", (END, "{{- '' if turn.role == 'system' else '<|end|>' -}}")),
        (
            "unbalanced_delimiters",
            "warning",
            (
                WORDS,
                "{{- ('<tool_result>' if loop.index < 4) ~ words ~ '</tool_result>' if turn.name else words -}}",
            ),
        ),
        ("tool_calls_dropped", "error", ("given | tojson", "dict(given | items | selectattr(1)) | tojson")),
        ("tool_calls_dropped", "warning", ("or [] -%}", "or [] if call.function.arguments -%}")),
    ],
)
def test_a_breach_is_found_with_its_line_and_an_example_that_shows_it(code, severity, edits):
    finding = codes(source := with_fault(edits))[code]
    assert (finding.severity, bool(finding.line)) == (severity, True)
    assert shown_by(source, finding)[-4000:] == (finding.example.prompt or "")


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    role=st.sampled_from(["system", "developer", "user", "assistant"]),
    place=st.sampled_from(["loop.first", "loop.last", "not loop.first and not loop.last"]),
    ending=st.sampled_from(["add_generation_prompt", "not add_generation_prompt"]),
)
def test_no_role_can_vanish_in_any_position_or_ending(role, place, ending):
    found = codes(with_fault(skipping(f"turn['role'] == '{role}' and {place} and {ending}")))
    assert any(code.endswith("_dropped") for code in found)


def test_a_role_that_is_refused_is_no_finding():
    refusing = WORDS + "{{ raise_exception('Unknown role.') if turn['role'] in ['developer', 'function'] }}"
    assert codes(with_fault((WORDS, refusing))) == {}


def test_a_template_that_stores_reasoning_as_the_model_writes_it_has_no_findings():
    assert codes(THINKS) == {}


@pytest.mark.parametrize(
    ("code", "old", "new", "switches"),
    [
        (
            "unbalanced_delimiters",
            "words.split('</think>')",
            "words.split('</think>') if '<think>' in words else [words]",
            {},
        ),
        ("unbalanced_delimiters", ".split('<think>')[-1]", "", {}),
        ("generation_prompt_mismatch", "'<think>\\n' ~ thought ~ '\\n</think>\\n' ~", "", {}),
        ("generation_prompt_mismatch", "'<think>\\n' ~ thought", "'<think>' ~ thought", {}),
        ("generation_prompt_mismatch", "{{ '\\n\\n</think>", "{{ '</think>", {"enable_thinking": False}),
        ("reasoning_dropped", "~ thought ~", "~ (thought if not turn['tool_calls']) ~", {}),
        ("thinking_switch_wrong", "is false", "is true", {"enable_thinking": False}),
        ("thinking_switch_wrong", "is false", "is defined", {"enable_thinking": True}),
    ],
)
def test_a_continuation_that_does_not_render_back_is_found(code, old, new, switches):
    assert old in THINKS
    for opener, closer in (("<think>", "</think>"), ("[THINK]", "[/THINK]")):
        source = THINKS.replace(old, new).replace("<think>", opener).replace("</think>", closer)
        finding = codes(source, None)[code]
        assert finding.example.chat_template_kwargs == switches


def test_switches_are_the_variables_that_a_caller_may_set():
    source = """
        {% set style = style | default('plain') %}{% set level = effort or 'low' %}{% set own = 1 %}
        {% for m in messages %}{{ m.content if own and style == 'rich' and level in ['high'] and budget > 9 }}
        {% endfor %}
        {{ bos_token }}{{ raise_exception }}"""
    found = {(name, value) for name, value in outline_of(source).switches if not isinstance(value, bool)}
    assert found == {("style", "rich"), ("effort", "high"), ("budget", 9)}
    assert {name for name, _ in outline_of(source).switches} == {"style", "effort", "budget"}


def test_a_diff_sees_a_switch_that_was_inverted():
    old = SOUND + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
    compared = compare_prompts(old, old.replace("is false", "is true"))
    assert {tuple(change.chat.chat_template_kwargs) for change in compared.changed} == {("enable_thinking",)}
    assert compared.summary.startswith(f"{len(compared.changed)} of ")
    assert compare_prompts(old, old + "{# A note. #}").summary.startswith("All ")


def test_a_diff_of_two_templates_that_fail_does_not_call_them_alike():
    compared = compare_prompts("{{ raise_exception('No.') }}", "{{ messages.nothing() }}")
    assert (compared.changed, compared.unchanged, "as before" in compared.summary) == ([], 0, False)


def test_a_diff_gives_a_template_the_form_of_content_that_it_needs():
    old = "{% for m in messages %}{{ m.content[0].text + '.' }}{% endfor %}"
    assert compare_prompts(old, old.replace("'.'", "'!'")).changed


def test_every_catalogued_format_is_named_with_its_stops_and_has_no_error():
    for name, one in formats().items():
        result = check_template(one.template().source)
        assert (result.format, result.stop_tokens, result.errors) == (name, list(one.stop), [])


def test_a_format_is_known_however_its_source_is_written():
    result = check_template(ONE_LINE.replace("'<|im_end|>'", "eos_token"), CHATML_TABLE)
    assert (result.format, result.nearest_format, result.stop_tokens) == ("chatml", None, ["<|im_end|>"])


@pytest.mark.parametrize(
    ("old", "new"), [("m.role + '\\n'", "m.role + ' '"), ("m.role", "m.role | replace('ant', 'ent')")]
)
def test_a_near_miss_is_a_warning_that_says_how_it_differs(old, new):
    result = check_template(ONE_LINE.replace(old, new), CHATML_TABLE)
    assert (result.format, result.nearest_format.name, result.errors) == (None, "chatml", [])
    assert "<|im_start|>assistant\\n" in result.nearest_format.differences[0]
    assert "format_near_miss" in [finding.code for finding in result.findings]


def test_a_format_that_ends_turns_with_another_eos_is_a_near_miss():
    base = TokenTable("base", {"eos_token": "<|endoftext|>"}, CHATML_TOKENS, ["<|endoftext|>"])
    assert "format_near_miss" in codes(ONE_LINE.replace("'<|im_end|>'", "eos_token"), base)


def test_a_turn_with_a_call_is_closed_too_where_one_edit_can():
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}{{ m.tool_calls | tojson }}"
        "{% else %}{{ m.content or '' }}{% endif %}{{ '<|im_end|>' if m.role != 'assistant' }}\n{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{}]}
    assert render(repair(source, CHATML_TABLE).source, [call]).endswith("[{}]<|im_end|>\n")


def test_another_format_than_the_stop_tokens_is_a_warning():
    result = check_template(find_template("alpaca").source, CHATML_TABLE)
    assert (result.format, result.stop_tokens) == ("alpaca", ["<|im_end|>"])
    assert [(one.code, one.severity) for one in result.findings] == [("wrong_format_for_model", "warning")]
    base = TokenTable("base", {"eos_token": "<|endoftext|>"}, CHATML_TOKENS, ["<|endoftext|>"])
    assert check_template(find_template("alpaca").source, base).findings == []


@pytest.mark.parametrize(
    ("right", "wrong", "needs_tokenizer"),
    [
        *(
            ("<|im_end|>", wrong, False)
            for wrong in ("<|im_end>", "<im_end|>", "<|im_end|", "<|im_end", "<| im_end |>")
        ),
        *(("<|im_end|>", wrong, True) for wrong in ("<im_end>", "<|IM_END|>", "<|imend|>", "<|im_ned|>", "<|im-end|>")),
        *(("<|im_end|>", wrong, True) for wrong in ("</|im_end|>", "&lt;|im_end|&gt;", "<|im\\\\_end|>")),
        *(("<|im_start|>", wrong, True) for wrong in ("<|im_strat|>", "<|im_stat|>", "<|im_begin|>")),
    ],
)
def test_a_misspelt_control_token_is_an_error_and_is_fixed(right, wrong, needs_tokenizer):
    table = CHATML_TABLE if needs_tokenizer else None
    before, _, after = CHATML.rpartition(right)
    for source in (ONE_LINE.replace(right, wrong), before + wrong + after):
        assert "control_token_not_in_vocab" in [error.code for error in check_template(source, table).errors]
        assert repair(source, table).source in (ONE_LINE, CHATML)


@pytest.mark.parametrize(
    "source",
    [
        ONE_LINE.replace(" + '<|im_end|>'", ""),
        CHATML.replace("<|im_end|>", ""),
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{{ m.content or '' }}\n"
        "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
        ONE_LINE.replace("'<|im_end|>' + '\\n'", "('' if loop.last and m.role == 'assistant' else '<|im_end|>\\n')"),
        ONE_LINE.replace(
            "+ '<|im_end|>' + '\\n' }}", "}}{% if not loop.last or m.role != 'assistant' %}<|im_end|>\n{% endif %}"
        ),
        ONE_LINE.replace("'<|im_end|>' + '\\n'", "('' if m.role == 'assistant' else '<|im_end|>\\n')"),
        ONE_LINE.replace("'<|im_end|>'", "('' if m.role == 'assistant' else '<|im_end|>')"),
        CHATML.replace(
            "assistant\\n' + text(message['content']) + '<|im_end|>\\n'", "assistant\\n' + text(message['content'])"
        ),
        CHATML.replace(
            "assistant\\n' + text(message['content']) + '<|im_end|>", "assistant\\n' + text(message['content']) + '"
        ),
    ],
)
def test_a_missing_end_of_turn_is_fixed(source):
    result = check_template(source, CHATML_TABLE)
    assert ([error.code for error in result.errors], result.stop_tokens) == (["end_of_turn_missing"], ["<|im_end|>"])
    repaired = repair(source, CHATML_TABLE)
    assert (repaired.fixed_codes, repaired.result.errors) == (["end_of_turn_missing"], [])
    assert render(repaired.source, CHAT) == render(CHATML, CHAT)


def test_a_misspelling_is_found_in_other_kinds_of_bracket():
    for name, right, wrong in (
        ("deepseek-v3", "<\uff5cUser\uff5c>", "<\uff5cUsre\uff5c>"),
        ("mistral-7-tekken", "[SYSTEM_PROMPT]", "[SYSTEM_PROMP]"),
        ("mistral-3", "[/INST]", "[/INST"),
        ("gemma-4", "<turn|>", "<turn>"),
        ("gemma", "<end_of_turn>", "<end_of_turn"),
    ):
        source = find_template(name).source
        table = TokenTable(
            "test", {"bos_token": "<s>", "eos_token": "</s>"}, dict.fromkeys(DELIMITER.findall(source), 1)
        )
        assert repair(source.replace(right, wrong), table).source == source


def test_a_format_that_closes_earlier_replies_otherwise_needs_only_its_last_stop():
    source = find_template("harmony").source
    table = TokenTable("test", {}, dict.fromkeys(DELIMITER.findall(source), 1), ["<|return|>"], knows_all_stops=True)
    assert check_template(source, table).errors == []


def test_another_word_for_a_token_is_not_fixed_unless_that_makes_a_catalogued_format():
    unsure = ONE_LINE.replace("im_start", "im_begin").replace("m.role + '\\n'", "m.role + ': '")
    assert repair(unsure, CHATML_TABLE).source == unsure


def test_eos_is_added_to_a_format_that_ends_replies_with_it():
    alpaca = find_template("alpaca").source
    repaired = repair(alpaca.replace(" + eos_token", ""), None)
    assert render(repaired.source, CHAT, eos_token="</s>") == render(alpaca, CHAT, eos_token="</s>")


@pytest.mark.parametrize("name", ["glm-4", "vicuna-0", "rwkv-world"])
def test_a_format_that_closes_no_reply_is_left_alone(name):
    assert repair(find_template(name).source, None).fixed_codes == []
