import subprocess

import pytest

from tests.deploy.installs import CHECKOUT, build


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built the long way round, so that it lacks whatever the sdist or an image's build context leaves out."""
    sdist = build("sdist", CHECKOUT, tmp_path_factory.mktemp("sdist"))
    context = tmp_path_factory.mktemp("context")
    rules = (CHECKOUT / ".dockerignore").read_text().splitlines()
    admitted = [f"{sdist.name.removesuffix('.tar.gz')}/{rule[1:]}" for rule in rules if rule.startswith("!")]
    subprocess.run(["tar", "--strip-components=1", "-xzf", sdist, *admitted], cwd=context, check=True)
    return build("wheel", context, tmp_path_factory.mktemp("wheel"))
