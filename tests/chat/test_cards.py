import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.cards import read_claims
from chatplate.chat.catalogue import formats
from chatplate.chat.rendering import render
from chatplate.chat.shape import shape_of

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SHAPES = {name: shape_of(one.template().source, TOKENS) for name, one in formats().items()}
ALPACA = formats()["alpaca"].preamble


def described(body, prompt_template=None):
    prompts = read_claims(body, prompt_template).prompts
    return {name for name, shape in SHAPES.items() if any(prompt.describes(shape, "<s>") for prompt in prompts)}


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
    assert shown.shows("<|im_start|>user\n", SHAPES["chatml"].header)
    assert not shown.shows("<|user|>\n", SHAPES["zephyr"].header)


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
