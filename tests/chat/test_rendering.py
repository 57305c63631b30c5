"""Differential tests: transformers is the reference."""

from dataclasses import dataclass
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from transformers.utils import chat_template_utils

from chatplate.chat.rendering import Chat, choose_template, render, render_all
from chatplate.errors import InvalidInputError, TemplateError
from tests.support.tiny import make_tokenizer

NOW = datetime(2025, 3, 4, 5, 6, 7)  # noqa: DTZ001
SCHEMA = {"type": "object", "properties": {"é": {"type": "string", "description": "<b>"}}, "required": ["é"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Döes it.", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"é": "x", "n": [1.5, None]}}}
USER, REPLY = {"role": "user", "content": " Grüß <dich> "}, {"role": "assistant", "content": "Hi. "}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "f", "content": "4"}
THOUGHT = {"role": "assistant", "content": "", "reasoning": "Let me "}
CASES = [
    Chat([USER], add_generation_prompt=True),
    Chat([{"role": "system", "content": "Be brief."}, USER, REPLY, USER, REPLY]),
    Chat([USER, REPLY], continue_final_message=True),
    Chat([USER, THOUGHT], continue_final_message="reasoning_content"),
    Chat([USER, REPLY], continue_final_message="thinking"),
    Chat([USER, REPLY], continue_final_message=True, add_generation_prompt=True),
    Chat([USER, {"role": "assistant", "content": [{"type": "text", "text": "A"}]}], continue_final_message=True),
    Chat([USER], documents=[{"title": "T", "text": "Body"}], variables={"enable_thinking": False}),
    Chat(
        [USER, REPLY | {"content": None, "tool_calls": [CALL]}, RESULT],
        tools=TOOLS,
        add_generation_prompt=True,
    ),
]

texts = st.text(" \n<>/ab{}é\r", max_size=8) | st.sampled_from(["<think>a</think>b", "<tool_response>a"])
messages = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user", "user", "assistant", "assistant", "tool"]),
        "content": texts | st.none() | st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": texts})),
    },
    optional={"tool_calls": st.sampled_from([None, [], [CALL], [CALL] * 2]), "thinking": texts, "reasoning": texts},
)
chats = st.builds(
    Chat,
    st.lists(messages, max_size=4).map(lambda later: [USER, *later]),
    tools=st.sampled_from([None, [], TOOLS]),
    add_generation_prompt=st.booleans(),
    continue_final_message=st.sampled_from([False, False, False, True, "reasoning"]),
)


@pytest.fixture(scope="module")
def compare(test_data):
    tokenizer = make_tokenizer()
    sources = {path.name: path.read_bytes().decode() for path in sorted(test_data.glob("templates/*/*.jinja"))}

    def expected(source, chat):
        names = ("tools", "documents", "add_generation_prompt", "continue_final_message")
        options = {name: getattr(chat, name) for name in names} | chat.variables
        try:
            return tokenizer.apply_chat_template(chat.messages, chat_template=source, tokenize=False, **options)
        except Exception:
            return None

    def compare(cases):
        """The number of prompts that both wrote."""
        tokens, count = tokenizer.special_tokens_map, 0
        ours = [Chat(**vars(chat) | {"now": NOW, "variables": tokens | chat.variables}) for chat in cases]
        for name, source in sources.items():
            for chat, output in zip(cases, render_all(source, ours), strict=True):
                assert (None if output.error else output.text) == expected(source, chat), name
                count += not output.error
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_template_utils, "datetime", type("Frozen", (), {"now": lambda: NOW}))
        yield compare


def test_vendors_templates_render_as_in_transformers(compare):
    assert compare(CASES) > 550


@settings(max_examples=12)
@given(st.lists(chats, min_size=6, max_size=6))
def test_generated_conversations_render_as_in_transformers(compare, cases):
    compare(cases)


def test_generation_spans_are_those_of_transformers(test_data):
    chat, tokens = Chat([USER, REPLY] * 2), {"bos_token": "<s>", "eos_token": "</s>"}
    paths = sorted(test_data.glob("templates/trl/[cdglnpq]*_training.jinja"))
    for source in [path.read_text(encoding="utf-8") for path in paths if "llava" not in path.name]:
        _, [spans] = chat_template_utils.render_jinja_template(
            [chat.messages], chat_template=source, return_assistant_tokens_mask=True, **tokens
        )
        [output] = render_all(source, [Chat(chat.messages, variables=tokens)])
        assert len(spans) >= 2
        assert list(map(tuple, output.spans)) == spans


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "Drop one"),
        ({"continue_final_message": "thinking"}, "has no 'thinking'"),
        ({"continue_final_message": "role"}, "never reads 'role'"),
        ({"continue_final_message": True}, "drops or changes"),
    ],
)
def test_a_message_that_cannot_be_continued_says_why(options, cause):
    with pytest.raises(TemplateError, match=cause):
        render("{{ messages[0].content }}", [USER, REPLY], **options)


def test_objects_reach_the_template_as_plain_data():
    class Model(BaseModel):
        role: str = "user"
        name: str | None = None

    @dataclass
    class Plain:
        role: str

    source = "{{ messages | tojson }}"
    written = render(source, [Model(), Plain("tool"), {"image": object()}])
    assert written == '[{"role": "user"}, {"role": "tool"}, {"image": "<object>"}]'


def test_one_bad_chat_spoils_no_other():
    source = "{% if messages | length > 1 %}{{ messages[0].content * 10 ** 7 }}{% endif %}ok"
    outputs = list(render_all(source, [Chat([USER]), Chat([USER] * 2), Chat([]), Chat([USER])]))
    assert [one.error.code if one.error else one.text for one in outputs] == [
        *("ok", "template_limit", "invalid_chat", "ok")
    ]


def test_named_templates_are_chosen_as_in_transformers():
    named = {"default": "d", "tool_use": "t", "rag": "r"}
    chosen = [choose_template(named, name, has_tools=tools) for name, tools in ((None, 0), (None, 1), ("rag", 1))]
    assert chosen == ["d", "t", "r"]
    with pytest.raises(InvalidInputError, match="one of: rag"):
        choose_template({"rag": "r"}, None, has_tools=False)
