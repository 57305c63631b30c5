"""`chatplate grammar`."""

import click

from chatplate.cli.output import echo_exactly, json_option, printable

TOOLS_HELP = "Tool schemas, as JSON or YAML, or NAME[@VERSION] in the registry."
tool_choice_option = click.option("--tool-choice", metavar="auto|required|none|NAME", default="auto", show_default=True)
parallel_option = click.option(
    "--parallel/--no-parallel", default=None, help="Several calls in a turn. Default: as the template has."
)


@click.command()
@click.argument("template")
@click.option("--tools", metavar="FILE", required=True, help=TOOLS_HELP)
@click.option("--tokenizer", metavar="MODEL", help="For the ids of special tokens. Default: TEMPLATE's own.")
@tool_choice_option
@parallel_option
@json_option
def grammar(
    template: str, tools: str, tokenizer: str | None, tool_choice: str, parallel: bool | None, as_json: bool
) -> None:
    """Print the llguidance grammar that allows only valid calls, in a template's own syntax.

    TEMPLATE is a file, NAME[@VERSION] or a model. Example: chatplate grammar ./my-checkpoint --tools tools.json
    """
    from chatplate.cli.references import find_template_files, resolve_tokenizer, resolve_tools
    from chatplate.tools.grammar.export import export_grammar

    files = find_template_files(template)
    table = resolve_tokenizer(tokenizer) if tokenizer else files.load_tokenizer()
    exported = export_grammar(
        files.for_tools.source,
        resolve_tools(tools),
        tool_choice,
        parallel=parallel,
        variables=table.special_tokens if table else None,
        control_tokens=table.control_tokens if table else None,
    )
    unenforced = [f"The grammar cannot enforce {key}. Check finished calls for it." for key in exported.unenforced]
    for warning in [*exported.warnings, *unenforced]:
        click.echo(printable(warning), err=True)
    echo_exactly(exported.model_dump_json(indent=2) + "\n" if as_json else exported.grammar)
