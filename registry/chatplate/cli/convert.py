"""`chatplate convert`."""

import os
from pathlib import Path

import click

from chatplate.cli.output import echo_exactly, printable
from chatplate.errors import InvalidInputError


@click.command()
@click.argument("template")
@click.option("--to", "form", type=click.Choice(["jinja", "training", "ollama"], case_sensitive=False), required=True)
@click.option("--tokenizer", metavar="MODEL", help="For its special tokens and stops. Default: TEMPLATE's own.")
@click.option("--name", help="Which of a model's templates, such as tool_use. Default: the one for plain chats.")
@click.option("--revision", metavar="R", help="A branch, tag or commit, if TEMPLATE is on the Hub.")
def convert(template: str, form: str, tokenizer: str | None, name: str | None, revision: str | None) -> None:
    """Print a template as Jinja, with generation tags for training, or as an Ollama Modelfile.

    TEMPLATE is a template file, a checkpoint's folder, a Hub id, a GGUF file or NAME[@VERSION].
    Example: chatplate convert ./my-checkpoint --to training > training.jinja
    """
    from chatplate.chat.convert import Converted
    from chatplate.chat.rendering import choose_template
    from chatplate.chat.template import has_unstorable_characters
    from chatplate.cli.references import find_template_files, plain_name, resolve_tokenizer

    files = find_template_files(template, revision)
    source = choose_template(files.templates, name or plain_name(files.templates), has_tools=False)
    if has_unstorable_characters(source):
        raise InvalidInputError(f"The template in {template} holds a NUL or an unpaired surrogate. Fix it.")
    table = resolve_tokenizer(tokenizer) if tokenizer else None
    if form == "training":
        from chatplate.chat.convert.training import training_form

        converted = training_form(source, table or files.load_tokenizer())
    elif form == "ollama":
        from chatplate.chat.convert.ollama import DEFAULT_WEIGHTS, modelfile

        weights = next(filter(None, map(_local_weights, (tokenizer, template))), DEFAULT_WEIGHTS)
        converted = modelfile(source, table or files.load_tokenizer(), weights)
    else:
        converted = Converted(source)
    echo_exactly(converted.text)
    for note in converted.notes:
        click.echo(printable(f"Note: {note}"), err=True)


def _local_weights(reference: str | None) -> str | None:
    """A path that Ollama can import. It is absolute, since Ollama reads a relative one from the Modelfile's folder."""
    from chatplate.hub.checkpoint import open_checkpoint

    path = Path(os.path.expanduser(reference or "")).absolute()
    if not reference or not (os.path.isdir(path) or (os.path.isfile(path) and path.suffix.lower() == ".gguf")):
        return None
    checkpoint = open_checkpoint(str(path))
    if checkpoint.gguf_file:
        return str(checkpoint.path(checkpoint.gguf_file))
    return str(path) if checkpoint.has_weights and not checkpoint.is_adapter else None
