"""What can be known of deploy/ without a container engine."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from chatplate.settings import Settings
from tests.deploy.files import DEPLOY, read_compose, read_example_env, read_image, read_manifests

PASSWORDS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two"}
SETTINGS = {f"CHATPLATE_{name.upper()}" for name in Settings.model_fields}
OLDEST_KUBERNETES = "1.30"


def named_settings(text):
    return set(re.findall(r"CHATPLATE_[A-Z_]+", text))


@pytest.fixture(scope="module")
def pods():
    workloads = [one for one in read_manifests() if one["kind"] in ("Deployment", "Job")]
    return {one["metadata"]["name"]: one["spec"]["template"]["spec"] for one in workloads}


def test_the_compose_file_follows_its_specification():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=compose-spec", DEPLOY / "compose.yaml"]
    assert subprocess.run(check).returncode == 0


def test_the_manifests_follow_the_schemas_and_none_is_left_out():
    manifests = read_manifests()
    for manifest in manifests:
        kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)
    files = [path for path in DEPLOY.glob("kubernetes/*") if path.name != "kustomization.yaml"]
    assert len(manifests) == sum(len(list(yaml.safe_load_all(path.read_text()))) for path in files)


def test_every_setting_named_exists_and_compose_hands_on_all_that_a_service_has_use_for():
    """A misspelt setting would be ignored in silence."""
    assert named_settings("".join(path.read_text() for path in DEPLOY.rglob("*.*"))) <= SETTINGS
    handed_on = named_settings((DEPLOY / "compose.yaml").read_text())
    assert SETTINGS - handed_on == {"CHATPLATE_HOME", "CHATPLATE_URL", "CHATPLATE_TOKEN"}
    assert named_settings((DEPLOY / ".env.example").read_text()) <= handed_on


def test_no_secret_has_a_default():
    assert not any(value for name, value in read_example_env().items() if re.search("PASSWORD|TOKEN|SECRET", name))
    for name, value in PASSWORDS.items():
        with pytest.raises(LookupError):
            read_compose(**{name: value})
    assert "Secret" not in {manifest["kind"] for manifest in read_manifests()}


def test_only_the_hub_worker_holds_the_write_token(pods):
    services = read_compose(**PASSWORDS, HF_WRITE_TOKEN="hf_writes")
    assert [name for name, service in services.items() if "hf_writes" in str(service)] == ["hub-worker"]
    assert not [name for name, service in services.items() if "env_file" in service]
    assert [name for name, pod in pods.items() if re.search("hub-write|HF_TOKEN", str(pod))] == ["hub-worker"]
    assert "worker" not in read_image(services["hub-worker"]["build"]["dockerfile"]).extras


def test_nothing_runs_as_root_or_with_privileges(pods):
    for service in read_compose(**PASSWORDS).values():
        user = service.get("user") or read_image(service["build"]["dockerfile"]).user
        assert user.split(":")[0] not in ("root", "0")
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    for pod in pods.values():
        assert (pod["securityContext"]["runAsNonRoot"], pod["automountServiceAccountToken"]) == (True, False)
        assert [container["securityContext"] for container in pod["containers"]] == [
            {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
        ]


def test_kubernetes_runs_and_probes_what_compose_does(pods):
    """So that running the compose file vouches for both."""
    services = {name: one for name, one in read_compose(**PASSWORDS).items() if "build" in one}
    assert pods.keys() == services.keys()
    for name, service in services.items():
        [container] = pods[name]["containers"]
        assert container["args"] == [word for word in service["command"] if not word.startswith("--processes")]
        assert container["image"].removeprefix("chatplate-") == service["build"]["dockerfile"].split(".")[-1]
        assert ("nvidia.com/gpu" in container["resources"]["limits"]) == ("deploy" in service)
        if "healthcheck" in service:
            [port] = container["ports"]
            probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("readiness", "liveness", "startup")]
            assert {probe["port"] for probe in probes} == {port["name"]}
            assert f":{port['containerPort']}{probes[0]['path']}'" in service["healthcheck"]["test"][-1]
