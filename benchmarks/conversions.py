"""`python -m benchmarks.conversions`: what `convert` reaches, as transformers and Ollama judge it."""

import tempfile
from importlib.metadata import distribution
from pathlib import Path

import click

from benchmarks import DATA
from chatplate.chat.catalogue import formats
from chatplate.chat.checks.prober import Prober
from chatplate.chat.checks.probes import EXCHANGE
from chatplate.chat.convert.ollama import modelfile
from chatplate.chat.convert.training import training_form
from chatplate.errors import InvalidInputError
from chatplate.hub.template_files import in_file
from tests.support import conversions, runtimes
from tests.support.gguf_files import write_gguf


def rendering_a_plain_chat(paths):
    sources = {path.stem: path.read_text(encoding="utf-8") for path in sorted(paths)}
    return {name: source for name, source in sources.items() if Prober(source, None).text(EXCHANGE)}


def collections():
    vendors = list(DATA.glob("templates/*/*.jinja"))
    installed = distribution("trl").locate_file("trl/chat_templates").glob("*.jinja")
    yield "catalogue", {name: one.template().source for name, one in formats().items()}
    yield "vendors", rendering_a_plain_chat(vendors)
    yield "TRL's others", rendering_a_plain_chat(one for one in installed if one.name not in {v.name for v in vendors})


def count(label, attempt):
    for collection, sources in collections():
        right = wrong = 0
        for name, source in sources.items():
            try:
                attempt(source)
                right += 1
            except InvalidInputError as error:
                click.echo(f"  {name}: {error}")
            except AssertionError as error:
                click.echo(f"  {name} is WRONG: {error}")
                wrong += 1
        click.echo(f"{label}, {collection}: {right} of {len(sources)} right, {wrong} wrong")


@click.command()
@click.argument("form", type=click.Choice(["training", "ollama"]))
def main(form):
    if form == "training":
        count(form, lambda source: conversions.assert_right_mask(source, training_form(source).text))
        return
    with tempfile.TemporaryDirectory() as folder, runtimes.ollama(Path(folder)) as ollama:
        table = in_file(write_gguf(Path(folder, "model.gguf"))).load_tokenizer()
        count(form, lambda source: conversions.assert_same_prompts(source, modelfile(source, table).text, ollama))


if __name__ == "__main__":
    main()
