import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat.catalogue import find_template
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.suite import check_template
from chatplate.chat.convert.mask_proof import mask_fault
from chatplate.chat.convert.training import training_form
from chatplate.chat.rendering import Chat, render_chat
from chatplate.errors import InvalidInputError
from tests.support.commands import chatplate
from tests.support.conversions import PLAIN, TOKENS, TOOLS, WITH_CALLS, assert_right_mask, chat, rendered

TURN = "'<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n'"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def looped(body, loop="for message in messages"):
    return f"{{% {loop} %}}{body}{{% endfor %}}{PROMPT}"


def masked(source, messages, **options):
    text, spans = rendered(source, messages, **options)
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("chatml", "a:1<|im_end|>", "a:2<|im_end|>"),
        ("llama-2", " a:1 </s>", " a:2 </s>"),
        ("dolly", "a:1\n\n### End", "a:2\n\n### End"),
        ("chatglm-2", "a:1</s>", "a:2</s>"),
        ("glm-4-7", "a:1<|user|>", "a:2"),
        ("nemotron-mini", "a:1\n<extra_id_1>", "a:2\n"),
        ("command-r7b", *(f"a:{n}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for n in (1, 2))),
        ("harmony", "<|channel|>final<|message|>a:1<|end|>", "<|channel|>final<|message|>a:2<|return|>"),
    ],
)
def test_the_mask_holds_each_reply_and_its_stop(name, first, last):
    converted = training_form(find_template(name).source)
    assert masked(converted.text, chat("s:Rule", "u:1", "a:1", "u:2", "a:2")) == [first, last]
    assert bool(converted.notes) == (last.rstrip() == "a:2")


def test_a_replys_name_in_its_header_is_outside_the_mask():
    source = looped("{{ " + TURN.replace("message.role", "(message.name or message.role)") + " }}")
    question, reply = chat("u:1", "a:1")
    assert masked(training_form(source).text, [question, reply | {"name": "Ann"}]) == ["a:1<|im_end|>"]


@pytest.mark.parametrize(
    "source",
    [
        looped(f"{{{{ {TURN} }}}}"),
        f"{{% macro turn(message) %}}{{{{ {TURN} }}}}{{% endmacro %}}" + looped("{{ turn(message) }}"),
        "{% set ns = namespace(out='') %}{% for message in messages %}"
        f"{{% set ns.out = ns.out + {TURN} %}}{{% endfor %}}{{{{ ns.out }}}}{PROMPT}",
        looped(f"{{% set message = messages[i] %}}{{{{ {TURN} }}}}", "for i in range(messages | length)"),
        "{# {% for message in messages %} #}{{ '{% endfor %}'[:0] }}\r\n" + looped(f"{{{{ {TURN} }}}}") + "\r\n",
        looped(f"{{% generation %}}{{{{ {TURN} }}}}{{% endgeneration %}}"),
        looped(f"{{% if loop.first %}}{{{{ bos_token }}}}{{% endif %}}{{{{ {TURN} }}}}").removesuffix(PROMPT),
        looped(f"{{{{ {TURN} }}}}{{% if loop.last %}}{PROMPT}{{% endif %}}").removesuffix(PROMPT),
        "{% if add_generation_prompt %}{% endif %}" + looped(f"{{{{ {TURN} }}}}") + "\n  ",
    ],
    ids=[
        "one expression",
        "macro",
        "variable",
        "index",
        "quoted tags",
        "wrong tags",
        "no prompt",
        "prompt in loop",
        "last spaces",
    ],
)
def test_however_the_template_is_written(source):
    converted = training_form(source).text
    assert rendered(converted, PLAIN[1])[0] == rendered(source, PLAIN[1])[0]
    assert masked(converted, PLAIN[0], add_generation_prompt=True) == masked(converted, PLAIN[0])
    assert masked(converted, PLAIN[0]) == ["a:Two<|im_end|>"]


@pytest.mark.parametrize(
    ("file", "ending"),
    [
        ("trl/qwen3", "</tool_call><|im_end|>"),
        ("trl/glm4moe", "</tool_call><|observation|>"),
        ("trl/gptoss", "}<|call|>"),
        ("llama.cpp/google-gemma-4-31B-it", "<tool_call|><|tool_response>"),
        ("llama.cpp/Apriel-1.6-15b-Thinker-fixed", "</tool_calls>\n<|end|>"),
        ("llama.cpp/Reka-Edge", "</tool_call>\n\n<sep>"),
    ],
)
def test_a_call_is_masked_up_to_its_stop_and_its_result_is_not(test_data, file, ending):
    source = (test_data / f"templates/{file}.jinja").read_text(encoding="utf-8")
    converted = training_form(source).text
    assert_right_mask(source, converted)
    assert masked(converted, WITH_CALLS, tools=TOOLS)[0].endswith(ending)


@pytest.fixture(scope="module")
def alpaca():
    return find_template("alpaca").source, training_form(find_template("alpaca").source).text


@given(
    st.lists(
        st.lists(st.sampled_from(["### Response:\n", "</s>", "\n\n", "A", "@turn~@", "@turn~~@", "é"])).map("".join),
        min_size=2,
    )
)
def test_no_message_can_move_the_mask(alpaca, texts):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    old, new = (render_chat(source, Chat(messages, variables=TOKENS)) for source in alpaca)
    assert new.text == old.text
    assert [new.text[start:end] for start, end in new.spans] == [f"{text}</s>" for text in texts[1::2]]


def test_its_own_output_passes_the_checks_and_converts_to_itself(alpaca):
    before, after = map(check_template, alpaca)
    assert {one.code for one in after.findings} <= {one.code for one in before.findings}
    assert (after.capabilities.loss_mask, training_form(alpaca[1]).text) == ("yes", alpaca[1])


@pytest.mark.parametrize(
    ("before", "inside", "after", "cause"),
    [
        ("", "'<|im_start|>assistant\\n' + message.content + '<|im_end|>'", "\\n", "header"),
        ("<|im_start|>assistant\\n", "message.content", "<|im_end|>\\n", "stop token would lie outside"),
        ("<|im_start|>assistant\\n", "message.content + '<|im_end|>\\n'", "", "after the stop"),
        ("<|im_start|>assistant\\n", "message.content + '<|im_end|>'", "", "would change"),
    ],
)
def test_the_proof_rejects_a_wrong_form(before, inside, after, cause):
    reply = f"{{{{ '{before}' }}}}{{% generation %}}{{{{ {inside} }}}}{{% endgeneration %}}{{{{ '{after}' }}}}"
    wrong = looped(f"{{% if message.role == 'assistant' %}}{reply}{{% else %}}{{{{ {TURN} }}}}{{% endif %}}")
    assert cause in mask_fault(Prober(looped(f"{{{{ {TURN} }}}}"), None), wrong)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages | map(attribute='content') | join('\\n') }}", "No loop"),
        ("{{ raise_exception('No.') }}", "does not render a plain chat"),
        (looped("{{ message.role }}: {{ messages[0].content }} {{ message.content }}</s>"), "did not write"),
        (
            "{% for m in messages %}{{ m.role[0] ~ loop.index }}:{{ m.content }}</s>{% endfor %}"
            "{{ 'a' ~ (messages | length + 1) ~ ':' if add_generation_prompt }}",
            "later reply's header",
        ),
    ],
)
def test_what_cannot_be_proved_is_refused(source, cause):
    with pytest.raises(InvalidInputError, match=cause):
        training_form(source)


def test_sft_trainer_takes_a_step_on_the_replies_alone(tiny_base, tmp_path):
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(tiny_base)
    tokenizer.chat_template = chatplate("convert", "chatml", "--to", "training", "--tokenizer", tiny_base).stdout
    settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    trainer = SFTTrainer(
        str(tiny_base),
        SFTConfig(str(tmp_path), assistant_only_loss=True, **settings),
        train_dataset=Dataset.from_list([{"messages": PLAIN[1]}]),
        processing_class=tokenizer,
    )
    [labels] = next(iter(trainer.get_train_dataloader()))["labels"]
    assert tokenizer.decode(labels[labels != -100]) == "a:四\n\nfive<|im_end|>a:Seven<|im_end|>a:Nine<|im_end|>"
    assert trainer.train().training_loss > 0
