"""The rows that call Chatplate from Python. Each function prepares, and returns the work to time.

Each runs in a process of its own and imports only what it needs, so that its peak memory is its own.
"""

from functools import partial

import chatplate
from benchmarks.inputs import unseen


def checking(source):
    chatplate.check_template(unseen("{{ messages }}"))  # starts the sandbox

    def work():
        chatplate.check_template(unseen(source))

    return work


def rendering(model, source, chats):
    tokens = chatplate.load_tokenizer(str(model)).special_tokens
    chatplate.render(source, chats[0], **tokens)

    def work():
        outputs = chatplate.render_all(source, (chatplate.Chat(chat, variables=tokens) for chat in chats))
        return [output.text for output in outputs]

    return work


def calling(folder, cases, with_xgrammar):
    """One question at a time, which is the peer's best batch size on a CPU."""
    from benchmarks.tool_calls import BOUNDED, load_decoder, requests_for, warmed

    (model, decoder), requests = load_decoder(folder), requests_for(cases)
    if with_xgrammar:
        from benchmarks.tool_call_xgrammar import Baseline

        complete = warmed((baseline := Baseline(model, decoder.guide)).complete)
        list(map(baseline.compile, requests))  # not timed, though ours is
    else:
        complete = warmed(partial(decoder.complete, decoding=BOUNDED))

    def work():
        for request in requests:
            complete([request])

    return work
