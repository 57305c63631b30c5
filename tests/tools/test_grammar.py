"""The exported grammar, run by llguidance itself on granite's own tokenizer."""

import json
import subprocess
import sys

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from tests.support.commands import chatplate

TOOLS = [{"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]}}]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.fixture(scope="module")
def accepts(granite):
    encoder = Tokenizer.from_file(str(granite / "tokenizer.json"))
    tokenizer = LLTokenizer(encoder.to_str(), eos_token=encoder.token_to_id("<|end_of_text|>"))

    def accepts(grammar, reply):
        assert not LLMatcher.validate_grammar(grammar, tokenizer)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        return matcher.consume_tokens(encoder.encode(reply).ids) and matcher.is_accepting()

    return accepts


@pytest.fixture
def tools(tmp_path):
    (path := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    return path


def test_a_models_grammar_allows_words_and_only_valid_calls(granite, accepts, tools):
    auto, required = (
        chatplate("grammar", granite, "--tools", tools, *options).stdout
        for options in ([], ["--tool-choice", "required", "--no-parallel"])
    )
    replies = [TAGGED, f"{TAGGED}\n{TAGGED}", "Shakespeare.", f"Let me look.\n{TAGGED}"]
    assert [accepts(auto, reply) for reply in replies] == [True] * 4
    assert [accepts(required, reply) for reply in replies] == [True, False, False, False]
    for wrong in (TAGGED.replace("weather", "news"), TAGGED.replace('"Oslo"', "7"), TAGGED[:-12]):
        assert not accepts(auto, wrong)


def test_a_plain_template_gives_json_calls_and_says_so(accepts, tools):
    result = chatplate("grammar", "chatml", "--tools", tools, "--tool-choice", "weather", "--json")
    assert accepts(json.loads(result.stdout)["grammar"], CALL)
    assert "describe the tools in your prompt" in result.stderr
    assert chatplate("grammar", "chatml", "--tools", tools, "--tool-choice", "none").exit_code == 2


def test_it_needs_no_model_library(granite, tools):
    barred = "import sys; sys.modules.update(torch=None, transformers=None, llguidance=None)"
    command = [sys.executable, "-c", f"{barred}; from chatplate.cli.main import main; main()", "grammar"]
    done = subprocess.run([*command, granite, "--tools", tools], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("start: ")
