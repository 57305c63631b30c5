import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.catalogue import find_template
from chatplate.errors import InvalidInputError
from chatplate.tools.calls import Completion, ToolCall
from chatplate.tools.history import read_history
from chatplate.tools.prompting import ToolPrompts
from chatplate.tools.requests import MAX_LISTED, SHORTLIST, ToolRequest
from chatplate.tools.schemas import Tool
from tests.support.tool_formats import ToolFormat

USER = {"role": "user", "content": "Weather in Oslo and Rome?"}
CALLS = [ToolCall(name="weather", arguments={"city": city}, id=city.lower()) for city in ("Oslo", "Rome")]
CALLED = Completion(tool_calls=CALLS, finish_reason="tool_calls")
RESULTS = [{"role": "tool", "tool_call_id": "rome", "content": "Sun"}, {"role": "tool", "content": {"sky": "grey"}}]
WEATHER = Tool("weather", "Get the forecast for a city.", {"type": "object", "properties": {}})


@pytest.mark.parametrize("turn", [CALLED, CALLED.message(), CALLED.model_dump()], ids=["object", "OpenAI", "--json"])
def test_a_reply_in_any_of_its_shapes_can_be_appended(turn):
    request = ToolRequest([USER, turn, *RESULTS], [WEATHER])
    assert ToolPrompts(ToolFormat("named").source, {}).prompt(request).partition("Rome?")[2] == (
        '<|im_end|>\n<|im_start|>assistant\n[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]'
        '{"city": "Rome"}<|im_end|>\n<|im_start|>tool\n{"sky": "grey"}<|im_end|>\n<|im_start|>tool\nSun<|im_end|>\n'
        "<|im_start|>assistant\n"
    )
    plain = ToolPrompts(find_template("chatml").source, {}).prompt(request)
    assert '{"name": "weather", "arguments": {"city": "Rome"}}<|im_end|>' in plain
    assert "weather returned: Sun\n" in plain


@given(st.dictionaries(st.text("ab é"), st.none() | st.integers() | st.text('a"\\\n{é') | st.lists(st.booleans())))
def test_arguments_survive_the_openai_shape(arguments):
    message = Completion(tool_calls=[ToolCall(name="f", arguments=arguments)], finish_reason="tool_calls").message()
    history = read_history([USER, json.loads(json.dumps(message)), {"role": "tool", "content": ""}])
    assert history[1]["tool_calls"][0].arguments == arguments


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one at least"),
        ([{"content": "Hi"}], "Message 1: .*role"),
        ([{"role": "user", "content": [{"type": "image"}]}], "as a string"),
        ([USER, CALLED], "has no result"),
        ([USER, CALLED, RESULTS[0], USER], 'Message 4: .*"oslo"'),
        ([USER, RESULTS[0]], "answers no call"),
        ([USER, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "Message 2: .*JSON object"),
        ([USER, {"role": "assistant", "content": "Fine."}], "nothing to answer"),
        ([{"role": "user", "content": "\ud800"}], "UTF-8"),
    ],
)
def test_a_faulty_chat_is_refused_with_its_cause(messages, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_history(messages)


def test_a_large_set_is_shortlisted_by_the_question_and_the_turns_before_it():
    others = [Tool(f"getRecord{number}", "Get the record.", {"type": "object"}) for number in range(MAX_LISTED)]
    assert ToolRequest([USER], others).offered == others
    follow_up = [{"role": "user", "content": "Hm?"}, CALLED, *RESULTS, {"role": "user", "content": "And Lima?"}]
    for messages in ([{"role": "user", "content": "Get the forecasts."}], follow_up):
        offered = ToolRequest(messages, [*others, WEATHER]).offered
        assert (offered[0], len(offered)) == (WEATHER, SHORTLIST)
    assert ToolRequest([USER], [*others, WEATHER], "getRecord7").offered == [others[7]]
    assert len(ToolRequest([USER], [*others, WEATHER], shortlist=99).offered) == MAX_LISTED + 1
