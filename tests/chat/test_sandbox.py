import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatplate.chat import sandbox
from chatplate.chat.rendering import BATCH_CHATS, Chat, render, render_all
from chatplate.errors import TemplateError

HELLO = [{"role": "user", "content": "Hello"}]
ECHO = "{{ messages[0].content }}"


def child():
    sandbox._pool.stop()
    assert render(ECHO, HELLO) == "Hello"
    return psutil.Process(next(iter(sandbox._pool.idle)).process.pid)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
        ("{{ 9 ** (9 ** 9) }}", "seconds"),
        ("{{ messages[0].content * 10 ** 9 }}", "memory"),
        ("{% for a in range(99999) %}{{ messages[0].content * 999 }}{% endfor %}", "characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "too deeply"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "too deeply"),
        ("x" * (sandbox.MAX_SOURCE_CHARS + 1), "characters long"),
    ],
    ids=["silent loop", "constant", "memory", "output", "recursion", "nesting", "source"],
)
def test_a_runaway_template_is_stopped_and_the_next_render_works(source, cause):
    with pytest.raises(TemplateError, match=cause) as raised:
        render(source, HELLO)
    assert raised.value.code == "template_limit"
    assert render(ECHO, HELLO) == "Hello"


def test_a_child_that_hangs_without_using_the_cpu_is_killed(monkeypatch):
    stuck = child()
    stuck.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "WALL_SECONDS", 0.2)
        with pytest.raises(TemplateError, match="stopped"):
            render(ECHO, HELLO)
    assert not stuck.is_running()
    assert render(ECHO, HELLO) == "Hello"


def test_the_child_holds_no_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert child().pid != os.getpid()
    assert "HF_TOKEN" not in child().environ()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("fine\n{% if %}", "line 2"),
        ("\n\n{{ raise_exception('No system role') }}", "line 3: No system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
    ],
)
def test_errors_name_their_cause(source, cause):
    with pytest.raises(TemplateError, match=cause):
        render(source, HELLO)


def test_threads_get_their_own_answers():
    texts = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        rendered = pool.map(lambda text: render(ECHO, [{"role": "user", "content": text}]), texts)
    assert list(rendered) == texts


def test_a_fork_gets_a_child_of_its_own():
    inherited = child().pid
    if not (pid := os.fork()):
        try:
            os._exit(render(ECHO, HELLO) != "Hello" or sandbox._pool.idle[0].process.pid == inherited)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert render(ECHO, HELLO) == "Hello"
    assert [one.process.pid for one in sandbox._pool.idle] == [inherited]


@given(st.text())
def test_message_text_stays_text(text):
    assert render(ECHO, [{"role": "user", "content": text + "{{ 1 }}"}]) == text + "{{ 1 }}"


def test_a_long_stream_keeps_its_order_and_is_not_read_far_ahead():
    source = "{{ raise_exception('No.') if messages[0].content == 300 else messages[0].content }}"
    numbers = count()
    chats = (Chat([] if number == 500 else [{"role": "user", "content": number}]) for number in numbers)
    outputs = list(islice(render_all(source, chats), 1000))
    assert [one.text for one in outputs] == ["" if number in (300, 500) else str(number) for number in range(1000)]
    assert [number for number, one in enumerate(outputs) if one.error] == [300, 500]
    assert next(numbers) <= 1000 + BATCH_CHATS * (sandbox.MAX_CHILDREN + 1)
