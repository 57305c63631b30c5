"""The `chatplate` command."""

import atexit
import gc
import os
import sys
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, cast

import click

from chatplate.cli.output import printable
from chatplate.errors import ChatplateError

_COMMANDS = {
    **{
        name: f"chatplate.cli.{name}:{name}"
        for name in ("apply", "check", "convert", "grammar", "jobs", "prs", "render", "serve")
    },
    **{name: f"chatplate.cli.versions:{name}" for name in ("templates", "tools")},
    **{name: f"chatplate.cli.lookups:{name}" for name in ("lock", "lookup")},
    **{name: f"chatplate.cli.admin:{name}" for name in ("audit", "export", "migrate", "tokens")},
    "import": "chatplate.cli.admin:import_",
}
_RUN_TEMPLATES = ("apply", "check", "convert", "grammar", "render")


class Failure(click.ClickException):
    exit_code = 2


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_COMMANDS, *entry_points(group="chatplate.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:  # reading the entry points is slow
            return cast(click.Command, resolve_name(_COMMANDS[cmd_name]))
        return next((entry.load() for entry in entry_points(group="chatplate.commands", name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ChatplateError as error:
            raise Failure(printable(str(error))) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="chatplate")
def main() -> None:
    """Find and verify a model's chat template by testing it against the weights.

    Exits with 0 for a good result, 1 for a negative one, and 2 for bad input or a failure.
    """
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package
    # Imports make many objects and little garbage, so collecting, also at exit, only slows a short command.
    gc.set_threshold(50_000)
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())  # triton would report leaks
    if click.get_current_context().invoked_subcommand in _RUN_TEMPLATES:
        from chatplate.chat import sandbox

        sandbox.warm_up()
