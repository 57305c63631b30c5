"""The options that say how a training set is read, and the summary of one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from chatplate.chat.checks.data import DataSummary
    from chatplate.chat.datasets import Dataset


def dataset_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `columns`, `split` and `subset`, for `resolve_dataset`."""
    for option in (
        click.option("--subset", metavar="NAME", help="Of a dataset on the Hub or in a folder."),
        click.option("--split", metavar="NAME", help="Of a dataset on the Hub or in a folder. Default: train."),
        click.option(
            "--columns",
            multiple=True,
            metavar="FIELD=COLUMN,...",
            help="Where a training set has its chats, such as prompt=question,completion=answer or messages=dialog.",
        ),
    ):
        command = option(command)
    return command


def resolve_dataset(reference: str, columns: tuple[str, ...], split: str | None, subset: str | None) -> "Dataset":
    from chatplate.chat.dataset_rows import parse_columns
    from chatplate.hub.datasets import open_dataset

    return open_dataset(reference, parse_columns([pair for one in columns for pair in one.split(",")]), split, subset)


def show_summary(summary: "DataSummary") -> None:
    errors = summary.rows_with_errors
    lines = {
        "Data": f"{summary.chats:,} chat{'s' * (summary.chats != 1)} tried, "
        f"{errors:,} row{'s' * (errors != 1)} with errors"
    }
    if tokens := summary.tokens:
        lines["Tokens"] = (
            f"{tokens.total:,} in all. A chat: shortest {tokens.shortest:,}, median {tokens.median:,}, "
            f"95th percentile {tokens.percentile_95:,}, longest {tokens.longest:,}"
        )
        kept = f" of the {tokens.kept:,} within --max-length" if tokens.kept < tokens.total else ""
        marked = "the template's generation blocks" if tokens.loss_is_marked else "the replies and their ends of turn"
        lines["In loss"] = f"{tokens.loss_share:.1%}{kept} ({tokens.in_loss:,} tokens): {marked}"
    elif errors < summary.chats:
        lines["Tokens"] = "not counted. Name a model that has a tokenizer.json with --tokenizer"
    click.echo("\n".join(f"  {heading:10}{text}" for heading, text in lines.items()))
