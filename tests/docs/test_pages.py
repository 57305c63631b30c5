"""What the pages name exists: commands, options, settings, links and scripts."""

import ast
import re
from urllib.parse import unquote

import click
import pytest

from chatplate.cli.main import main
from chatplate.settings import Settings
from tests.docs.pages import PAGES, ROOT, blocks_of, chatplate_arguments, code_spans_of, prose_of, text_of

NOT_COMMANDS = {"chatplate opt-out"}  # what an owner writes under a pull request

every_page = pytest.mark.parametrize("page", PAGES)


def find_command(words):
    """The command that the first words name, and the rest of them."""
    command = main
    while isinstance(command, click.Group) and words and re.match("[a-z]", words[0]):
        name, *words = words
        found = [command.get_command(click.Context(command), one) for one in re.split(r"\\?\|", name)]
        assert all(found), f"There is no command {name}"
        command = found[0]
    return command, words


def parse(arguments):
    command, rest = find_command(arguments)
    if {"--help", "--version"}.isdisjoint(rest):
        command.make_context("chatplate", ["1" if word == "ID" else word for word in rest])


def unknown_options(synopsis):
    command, _ = find_command(synopsis.split())
    known = {name for one in command.get_params(click.Context(command)) for name in (*one.opts, *one.secondary_opts)}
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", synopsis)) - known


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_a_wrong_command_line_is_noticed():
    [arguments] = chatplate_arguments("T=$(chatplate tokens create ci --scope wright)")
    with pytest.raises(click.BadParameter, match="wright"):
        parse(arguments)
    assert unknown_options("check TEMPLATE [--fix] [--mend]") == {"--mend"}


@every_page
def test_examples_parse(page):
    for block in blocks_of(page):
        if block.language == "python":
            ast.parse(block.text)
        for command in block.commands():
            for arguments in chatplate_arguments(command):
                parse(arguments)


@every_page
def test_commands_in_prose_have_the_options_that_they_are_given(page):
    names = main.list_commands(click.Context(main))
    for span in sorted(set(code_spans_of(page)) - NOT_COMMANDS):
        if span.startswith("chatplate ") or span.partition(" ")[0] in names:
            assert not unknown_options(span.removeprefix("chatplate ").partition(" | ")[0]), span


def test_every_command_is_in_the_reference():
    named = {span.removeprefix("chatplate ").split()[0] for span in code_spans_of("docs/commands.md")}
    assert set(main.list_commands(click.Context(main))) - named == set()


@every_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose_of(page)):
        file, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_settings_are_real(page):
    real = {f"CHATPLATE_{name.upper()}" for name in Settings.model_fields} | {"CHATPLATE_TEST_DATA"}
    assert set(re.findall(r"\bCHATPLATE_[A-Z0-9_]+", text_of(page))) - real == set()


@every_page
def test_scripts_and_make_targets_are_real(page):
    for module in re.findall(r"python -m (benchmarks(?:\.\w+)+)", text_of(page)):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
    commands = code_spans_of(page) + [command for block in blocks_of(page) for command in block.commands()]
    targets = {match[1] for command in commands if (match := re.match(r"make ([a-z-]+)", command))}
    assert targets <= set(re.findall(r"^([a-z-]+):", text_of("Makefile"), re.MULTILINE))
