import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat import trainer_configs
from chatplate.chat.cards import read_claims
from chatplate.chat.catalogue import formats
from chatplate.chat.rendering import render
from chatplate.chat.shape import shape_of

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SHAPES = {name: shape_of(one.template().source, TOKENS) for name, one in formats().items()}
ALPACA = formats()["alpaca"].preamble


def described(body, prompt_template=None):
    shapes = read_claims(body, prompt_template).described(SHAPES.values(), "<s>")
    return {name for name, shape in SHAPES.items() if shape in shapes}


def card(block, language=""):
    return f"# Model\n\n```{language}\n{block}\n```\n"


@pytest.mark.parametrize(
    ("block", "name"),
    [
        (f"{ALPACA}\n\n### Instruction:\n{{prompt}}\n\n### Response:\n", "alpaca"),
        ("### Instruction:\n<your question here>\n\n### Response:", "alpaca-no-preamble"),
        ('prompt = f"### Instruction:\\n{instruction}\\n\\n### Response:\\n"', "alpaca-no-preamble"),
        ("USER: {{ user_message }} ASSISTANT:", "vicuna-no-preamble"),
        (
            "<|im_start|>system\n{system_message}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant",
            "chatml",
        ),
        ("<s>[INST] <<SYS>>\n{system_prompt}\n<</SYS>>\n\n{prompt} [/INST]", "llama-2"),
        ("<|user|>\n{question}</s>\n<|assistant|>\n{answer}</s>", "zephyr"),
    ],
)
def test_a_prompt_format_section_is_matched_to_the_catalogue(block, name):
    assert name in described(f"# Model\n\n## Prompt format\n\n```\n{block}\n```\n")


def test_the_match_is_exact():
    assert "alpaca" not in described("```\n### Instruction:\n{prompt}\n\n### Response:\n```")
    assert described("```\n### Instruction: {prompt}\n### Response:\n```") == set()


def test_the_metadata_can_hold_the_format_or_its_name():
    assert "mistral" in described("", "[INST] {prompt} [/INST]\n")
    assert read_claims("", "ChatML").names("chatml")


def test_a_named_or_shown_format_counts_but_a_mention_does_not():
    assert read_claims("It uses the **Alpaca** prompt format.").names("alpaca-no-preamble")
    assert not read_claims("Trained on the Alpaca data set, from Mistral.").names("alpaca")
    shown = read_claims("```\n<|im_start|>user\nHi!<|im_end|>\n<|im_start|>assistant\nHello\n```")
    assert shown.described([SHAPES["chatml"], SHAPES["zephyr"]], "<s>") == {SHAPES["chatml"]}


def test_ordinary_code_describes_nothing():
    code = 'import x\nprint(f"Output: {text}")\nmessages = [{"role": "user", "content": "Hi"}]'
    assert read_claims(f"```python\n{code}\n```").prompts == []


def test_an_unknown_format_becomes_a_template_and_its_text_stays_text():
    [prompt] = read_claims("```\n'{# Ask #}' {prompt}\n<<tell>> {response}<<over>>\n```").prompts
    [chat_format] = prompt.formats("<s>")
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert render(chat_format.template().source, chat) == "'{# Ask #}' Q\n<<tell>> A<<over>>"


@given(st.lists(st.sampled_from(["```", "\n", "{prompt}", "{system}", "{response}", "A: ", "'", "\\", "{{", "{bos}"])))
def test_any_card_yields_templates_that_compile(pieces):
    for prompt in read_claims("```\n" + "".join(pieces) + "\n```").prompts:
        for chat_format in prompt.formats("<s>"):
            chat = [{"role": "user", "content": "Question?"}]
            assert "Question?" in render(chat_format.template().source, chat, variables=TOKENS)


TURNS = {"system": "You are Finch.", "user": "Why is the sky blue?", "assistant": "Air scatters blue light."}


@pytest.mark.parametrize("name", ["alpaca", "chatml", "granite", "llama-2", "llama-3", "vicuna", "zephyr"])
@pytest.mark.parametrize("roles", ["user", "system user", "user assistant", "user assistant user"])
def test_a_worked_example_is_understood_however_it_is_written(name, roles):
    chat = [{"role": role, "content": TURNS[role]} for role in roles.split()]
    # With no delimiter of its own, a system message takes the preamble's place, and in a prompt it reads as one.
    if is_preamble := name in ("alpaca", "vicuna") and "system" in roles:
        name += "-no-preamble"
    text = render(formats()[name].template().source, chat, variables=TOKENS, add_generation_prompt=roles.endswith("r"))
    pieces = "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True))
    before, _, after = text.rpartition(TURNS["user"])
    cards = [
        card(text),
        card(text).replace("\n", "\r\n"),
        card(f"reply = generate({text!r})", "python"),
        card(f'prompt = """\\\n{text}"""', "python"),
        card(f"prompt = (\n{pieces})", "python"),
        card(f"prompt = {before!r} + question + {after!r}", "python"),
        card(f"{before}{{prompt}}{after}"),
    ]
    for written in cards[: 5 if is_preamble or roles.endswith("assistant") else None]:
        assert name in described(written), written


def test_a_worked_example_describes_only_the_formats_that_account_for_most_of_it():
    assert described(card("<|user|>\nHi</s>\n<|assistant|>\nHello</s>")) == {"zephyr"}
    plain = described(card("### Instruction:\nName a colour.\n\n### Response:\nBlue.</s>"))
    assert "alpaca-no-preamble" in plain
    assert not plain & {"alpaca", "vigogne-instruct", "deepseek-coder"}
    assert described(card("pip install transformers")) == set()


def axolotl(*datasets, top=""):
    listed = "".join(f"  - path: someone/data\n    {dataset}\n" for dataset in datasets)
    config = f"base_model: someone/base\n{top}\ndatasets:\n{listed}val_set_size: 0.05\nlora_r:"
    return f"<details><summary>See axolotl config</summary>\n\naxolotl version: `0.4.1`\n{card(config, 'yaml')}"


@pytest.mark.parametrize(
    ("body", "names", "keeps_parent"),
    [
        (axolotl("type: alpaca"), ["alpaca"], False),
        (axolotl("type: alpaca", top="chat_template: chatml"), ["alpaca"], False),
        (axolotl("type: alpaca").replace("\n", "\r\n"), ["alpaca"], False),
        (axolotl("type: sharegpt"), ["vicuna"], False),
        (axolotl("type: sharegpt", top="chat_template: chatml"), ["chatml"], False),
        (axolotl("type: sharegpt\n    conversation: llama3", "type: alpaca"), ["llama-3", "alpaca"], False),
        (axolotl("type: chat_template", top="chat_template: phi_3  # Phi"), ["phi-3"], False),
        (axolotl("type: chat_template\n    chat_template: gemma", top="chat_template: chatml"), ["gemma"], False),
        (axolotl("type: chat_template"), [], True),
        (axolotl("type: chat_template", top="chat_template: tokenizer_default"), [], True),
        (axolotl("type: chat_template", top="chat_template: tokenizer_default_fallback_chatml"), ["chatml"], True),
        (axolotl("type: chat_template", top="chat_template_jinja: '{% if x %}{% endif %}'"), [], False),
        (axolotl("type: chat_template", top="chat_template: unheard_of"), [], False),
        (axolotl("type: completion", top="# chat_template: chatml"), [], False),
        (card("chat_template: chatml"), ["chatml"], False),
        (card("datasets:\n  - tatsu-lab/alpaca"), [], False),
        (card("model_name_or_path: someone/base\n# template: qwen\ntemplate: llama3"), ["llama-3"], False),
        (card("llamafactory-cli train \\\n  --template vicuna \\\n  --stage sft"), ["vicuna"], False),
        ("Trained by LLaMA-Factory with `--template=mistral`.", ["mistral-3"], False),
        (card("llamafactory-cli train --template zephyr"), [], False),
        (card("cookiecutter --template alpaca"), [], False),
    ],
)
def test_a_trainers_config_names_the_format(body, names, keeps_parent):
    claims = read_claims(body)
    assert (claims.trainer_formats, claims.trainer_keeps_parent) == (names, keeps_parent)


def test_every_format_that_a_trainer_can_name_is_in_the_catalogue():
    tables = [table for name, table in vars(trainer_configs).items() if name.isupper() and isinstance(table, dict)]
    assert len(tables) == 4
    assert {name for table in tables for name in table.values()} <= set(formats())


def test_a_custom_axolotl_format_is_a_prompt():
    assert "mistral" in described(axolotl('type:\n      format: "[INST] {instruction} {input} [/INST]"'))
    fields = ["system_prompt: Be brief.", 'system_format: "{system}\\n"', 'format: "Q: {instruction}\\nA: "']
    [prompt] = read_claims(axolotl("\n      ".join(["type:", *fields]))).prompts
    assert (prompt.opening, prompt.header, prompt.is_open_ended) == ("Be brief.\nQ: ", "\nA: ", False)


DOUBLING = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    "block",
    [
        f"a0: &a0 {{x: y}}\n{DOUBLING}datasets: [*a60]",
        "datasets: " + "[" * 15_000,
        "datasets:\n" + "- " * 2000,
        "datasets: &a [*a]",
        "datasets: [{type: [alpaca], chat_template: {}}]",
        "datasets: !!python/object/apply:exit []",
        'datasets: "\\UFFFFFFFF"',
        'datasets: [{type: {format: "\\ud800 {instruction} A:"}}]',
        f"datasets: [{{type: {{system_prompt: {'a' * 9000}, format: '{'{system}' * 150}{{instruction}} A:'}}}}]",
        "x = 'a'" + " " * 3900 + "! 'b'",
    ],
    ids=range(10),
)
def test_a_hostile_card_claims_nothing_and_is_read_quickly(block):
    started = time.process_time()
    claims = read_claims(card(block) * 10)
    assert (claims.prompts, claims.trainer_formats, claims.trainer_keeps_parent) == ([], [], False)
    assert time.process_time() - started < 5
