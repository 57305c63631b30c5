"""`chatplate check`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.output import json_option

if TYPE_CHECKING:
    from chatplate.cli.check_targets import TargetResult


@click.command()
@click.argument("templates", metavar="TEMPLATE...", nargs=-1, required=True)
@click.option("--tokenizer", metavar="MODEL", help="Check against this tokenizer. Default: TEMPLATE's own.")
@click.option(
    "--data", type=click.Path(path_type=Path), metavar="CHATS.jsonl", help="Find rows that fail or lose text."
)
@click.option("--fix", is_flag=True, help="Mend mechanical faults in local files, and show the diff.")
@click.option("--verbose", "-v", is_flag=True, help="Show an example for each warning too, and notes.")
@json_option
def check(
    templates: tuple[str, ...], tokenizer: str | None, data: Path | None, fix: bool, verbose: bool, as_json: bool
) -> None:
    """Find the faults that break chat templates. It needs no server, account or weights.

    TEMPLATE is a template file, a checkpoint's folder, a Hub id, a tokenizer_config.json, a GGUF file or
    NAME[@VERSION]. Example: chatplate check ./my-checkpoint --data train.jsonl
    """
    from chatplate.chat.sandbox import MAX_CHILDREN
    from chatplate.cli import check_view
    from chatplate.cli.check_targets import check_target
    from chatplate.cli.references import find_template_files, resolve_tokenizer

    table = resolve_tokenizer(tokenizer) if tokenizer else None
    targets = [find_template_files(reference) for reference in templates]
    results: list[TargetResult] = []
    with ThreadPoolExecutor(MAX_CHILDREN) as pool:
        for group in pool.map(lambda target: check_target(target, table, data, fix=fix), targets):
            results += group
            for result in [] if as_json else group:
                check_view.show(result, verbose=verbose)
    if as_json:
        click.echo(json.dumps([result.model_dump(mode="json") for result in results], ensure_ascii=False))
    elif len(results) > 1:
        click.echo(f"{sum(bool(result.errors) for result in results)} of {len(results)} templates have errors.")
    if any(result.errors for result in results):
        raise click.exceptions.Exit(1)
