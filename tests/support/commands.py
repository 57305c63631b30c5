import json

from click.testing import CliRunner

from chatplate.cli.main import main


def chatplate(*arguments):
    """Runs the command line in this process. A traceback fails the test."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments):
    result = chatplate(*arguments, "--json")
    assert result.stdout, result.stderr
    printed = json.loads(result.stdout)
    assert result.exit_code == (printed["verdict"] != "verified")
    return printed


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
