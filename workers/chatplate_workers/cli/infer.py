"""`chatplate infer`."""

import click

from chatplate.cli.output import json_option
from chatplate.cli.requirements import require_worker_extra
from chatplate.errors import InvalidInputError
from chatplate_workers.cli import common


@click.command()
@common.model_argument
@common.revision_option
@click.option("--ignore-template", is_flag=True, help="Infer one even if the model ships a template.")
@common.weights_only_option
@common.base_option
@click.option("--write", is_flag=True, help="Add the verified template to a local folder.")
@json_option
def infer(
    model: str,
    revision: str | None,
    ignore_template: bool,
    weights_only: bool,
    base: str | None,
    write: bool,
    as_json: bool,
) -> None:
    """Find the chat template that a model was trained on.

    MODEL is a Hub id, a folder or a GGUF file. Example: chatplate infer ./my-checkpoint --write
    """
    require_worker_extra()
    from chatplate.hub.checkpoint import open_checkpoint
    from chatplate_workers.cli import outcome
    from chatplate_workers.verify import pipeline
    from chatplate_workers.verify.metadata import Options

    with common.progress_bar() as progress:
        checkpoint = open_checkpoint(model, revision)
        if write:
            outcome.require_writable(checkpoint)
        if write and ignore_template and checkpoint.shipped_template:
            raise InvalidInputError(
                f"--write would replace the template in {model}. `verify --write` does so if it is the wrong one."
            )
        options = common.with_registry(Options(weights_only, base, progress=progress))
        report = pipeline.infer(checkpoint, options, ignore_template=ignore_template)
    outcome.conclude(
        checkpoint, report, write=write, as_json=as_json, revision=revision, base=base, ignore_template=ignore_template
    )
