"""Chatplate's side of the rows that are timed in Python. Each function prepares, and returns the work to time."""

import chatplate


def _warm_tokens(model, source, chat):
    tokens = chatplate.load_tokenizer(str(model)).special_tokens
    chatplate.render(source, chat, **tokens)
    return tokens


def render_each(model, source, chats):
    tokens = _warm_tokens(model, source, chats[0])
    return lambda: [chatplate.render(source, chat, **tokens) for chat in chats]


def render_batch(model, source, chats):
    tokens = _warm_tokens(model, source, chats[0])
    return lambda: [
        one.text for one in chatplate.render_all(source, (chatplate.Chat(c, variables=tokens) for c in chats))
    ]
