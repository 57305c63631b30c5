"""`chatplate check`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from chatplate.cli.dataset_options import dataset_options, resolve_dataset
from chatplate.cli.output import json_option

if TYPE_CHECKING:
    from chatplate.cli.check_targets import Target, TargetResult


@click.command()
@click.argument("templates", metavar="TEMPLATE...", nargs=-1, required=True)
@click.option("--tokenizer", metavar="MODEL", help="Check against this tokenizer. Default: TEMPLATE's own.")
@click.option("--data", metavar="DATASET", help="Find the rows that spoil training: in a file, a folder or a Hub id.")
@click.option("--max-length", type=click.IntRange(1), metavar="N", help="With --data: the context length in tokens.")
@dataset_options
@click.option("--fix", is_flag=True, help="Fix in local files what has one right answer, and show the diff.")
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="FILE.gguf", help="Where --fix writes a GGUF file's copy."
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ignore", multiple=True, metavar="CODE", help="Leave out findings with this code. Can be repeated.")
@click.option(
    "--format", "output_format", type=click.Choice(["text", "github", "sarif"]), help="Annotations for CI, or text."
)
@click.option("--verbose", "-v", is_flag=True, help="Show an example for each warning too, and notes.")
@json_option
def check(
    templates: tuple[str, ...],
    tokenizer: str | None,
    data: str | None,
    max_length: int | None,
    columns: tuple[str, ...],
    split: str | None,
    subset: str | None,
    fix: bool,
    output: Path | None,
    strict: bool,
    ignore: tuple[str, ...],
    output_format: str | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Find the faults that break chat templates. It needs no server, account or weights.

    TEMPLATE is a template file, a checkpoint's folder, a Hub id, a tokenizer_config.json, a GGUF file or
    NAME[@VERSION]. Example: chatplate check ./my-checkpoint --data train.jsonl
    """
    from chatplate.chat.checks.data import check_dataset
    from chatplate.chat.checks.findings import Severity
    from chatplate.chat.sandbox import MAX_CHILDREN
    from chatplate.cli import check_view
    from chatplate.cli.check_targets import check_data_of, check_target, distinct_targets
    from chatplate.cli.references import resolve_tokenizer

    if as_json and output_format:
        raise click.UsageError("Give --json or --format, not both.")
    if data is None and (max_length or columns or split or subset):
        raise click.UsageError("--max-length, --columns, --split and --subset need --data.")
    dataset = None if data is None else resolve_dataset(data, columns, split, subset)
    ignored = {code.strip().lower().replace("-", "_") for codes in ignore for code in codes.split(",")}
    table = resolve_tokenizer(tokenizer) if tokenizer else None
    targets = distinct_targets(templates)
    if output and not (fix and len(targets) == 1 and targets[0].gguf):
        raise click.UsageError("--output is for --fix with one GGUF file. Other files are fixed where they are.")

    def run(target: "Target") -> "list[TargetResult]":
        if fix:
            from chatplate.cli.check_fix import fix_target

            target, group = fix_target(target, table, ignored, output)
        else:
            group = check_target(target, table)
        if dataset and target.original is None:
            check_data_of(target, table, partial(check_dataset, dataset, max_length), group[0])
        for result in group:
            result.findings = [finding for finding in result.findings if finding.code not in ignored]
        return group

    is_text = not as_json and output_format in (None, "text")
    results: list[TargetResult] = []
    with ThreadPoolExecutor(1 if fix else MAX_CHILDREN) as pool:  # two arguments may name the same files
        for group in pool.map(run, targets):
            results += group
            for result in group if is_text else []:
                check_view.show(result, verbose=verbose)
    failing = {Severity.ERROR, Severity.WARNING} if strict else {Severity.ERROR}
    failed = sum(result.fails(failing) for result in results)
    if not is_text:
        _echo_for_programs(results, output_format, verbose=verbose)
    elif len(results) > 1:
        click.echo(f"{failed} of {len(results)} templates have errors{' or warnings' * strict}.")
    if output and not any(result.fix for result in results):
        click.echo(f"There was nothing that --fix can fix, so {output} was not written.", err=True)
    if failed:
        raise click.exceptions.Exit(1)


def _echo_for_programs(results: "list[TargetResult]", output_format: str | None, *, verbose: bool) -> None:
    if output_format is None:
        click.echo(json.dumps([result.model_dump(mode="json") for result in results], ensure_ascii=False))
        return
    from chatplate.cli.check_annotations import github_commands, sarif_log

    if output_format == "sarif":
        click.echo(json.dumps(sarif_log(results), indent=2))
    for command in github_commands(results, with_notes=verbose) if output_format == "github" else ():
        click.echo(command)
