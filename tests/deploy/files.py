"""Reads what is in deploy/."""

import json
import re
from dataclasses import dataclass

import yaml

from tests.deploy.installs import CHECKOUT

DEPLOY = CHECKOUT / "deploy"


@dataclass(frozen=True)
class Image:
    extras: tuple[str, ...]
    environment: dict[str, str]
    entrypoint: list[str]
    user: str


def read_image(dockerfile):
    text = (CHECKOUT / dockerfile).read_text()

    def values(instruction):
        return re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)

    return Image(
        extras=tuple(re.search(r"/source\[(.*?)]", text)[1].split(",")),
        environment=dict(pair.split("=", 1) for line in values("ENV") for pair in line.split()),
        entrypoint=json.loads(values("ENTRYPOINT")[-1]),
        user=values("USER")[-1],
    )


def read_example_env():
    return dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / ".env.example").read_text(), re.MULTILINE))


def read_compose(**filled_in):
    """The services, as Compose resolves them once these values are filled into the example .env."""
    variables = read_example_env() | filled_in

    def substitute(match):
        name, operator, word = match.groups()
        if operator == "?" and not variables.get(name):
            raise LookupError(f"{name}: {word}")
        return variables.get(name) or word

    text = re.sub(r"\$\{(\w+):([-?])(.*?)}", substitute, (DEPLOY / "compose.yaml").read_text())
    services = yaml.safe_load(text)["services"]
    for service in services.values():
        values = {
            name: variables.get(name) if value is None else value for name, value in service["environment"].items()
        }
        service["environment"] = {name: value for name, value in values.items() if value is not None}
    return services


def read_manifests():
    folder = DEPLOY / "kubernetes"
    names = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    return [manifest for name in names for manifest in yaml.safe_load_all((folder / name).read_text())]
