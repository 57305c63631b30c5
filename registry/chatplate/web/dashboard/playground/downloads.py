"""The playground's template as a file: as it is, in its training form, or as an Ollama Modelfile."""

from dataclasses import replace
from urllib.parse import quote

from flask import Response

from chatplate.chat.convert.ollama import modelfile
from chatplate.chat.convert.training import training_form
from chatplate.chat.tokens import TokenTable
from chatplate.web.dashboard.playground.fields import Fields, public_model
from chatplate.web.dashboard.playground.prompts import format_tokens, special_tokens_in, variables_in

MAX_NOTES_CHARS = 1500  # they travel in a header
KINDS = {"jinja": "The template", "training": "Its training form", "ollama": "A Modelfile"}
_FILES = {"jinja": "chat_template.jinja", "training": "chat_template_training.jinja", "ollama": "Modelfile"}


def respond(kind: str, fields: Fields) -> Response:
    text, headers = fields["source"], {"Content-Disposition": f"attachment; filename={_FILES[kind]}"}
    if kind != "jinja":
        converted = (training_form if kind == "training" else modelfile)(text, _tokenizer(fields))
        text, headers["Chatplate-Notes"] = converted.text, quote(" ".join(converted.notes)[:MAX_NOTES_CHARS], " ")
    # Not text/plain, or a browser adds .txt to the name.
    return Response(text, mimetype="application/octet-stream", headers=headers)


def _tokenizer(fields: Fields) -> TokenTable | None:
    """The special tokens that the prompt is rendered with, less any placeholders."""
    if fields["tokenizer"]:
        table = public_model(fields["tokenizer"]).table
    else:
        name, tokens = format_tokens(fields["source"])
        table = TokenTable(name or "the playground", tokens)
    own = special_tokens_in(variables_in(fields))
    table = replace(table, special_tokens={**table.special_tokens, **own})
    return table if table.special_tokens else None
