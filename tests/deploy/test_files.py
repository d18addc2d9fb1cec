"""The compose files, the workflow and the alert rules, each under its own tool."""

import json
import os

import yaml

from .tools import ALERTS, ROOT, attempt, run

COMPOSE = ["docker-compose", f"--file={ROOT}/deploy/compose.yaml"]


def compose_service(*options, **variables):
    environment = {"PATH": os.environ["PATH"], "LOSSD_TOKEN": "secret", **variables}
    config = run(*COMPOSE, *options, "config", "--format=json", env=environment)
    return json.loads(config)["services"]["lossd"]


def test_compose_builds_this_checkout_for_the_gpus():
    service = compose_service()
    assert service["build"]["context"] == str(ROOT)
    assert service["environment"] == {"LOSSD_TOKEN": "secret"}
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert f"--data_dir={service['volumes'][0]['target']}" in (ROOT / "Dockerfile").read_text()


def test_compose_for_the_cpu_replaces_both_bases_and_asks_for_no_gpu():
    service = compose_service(f"--file={ROOT}/deploy/compose.cpu.yaml")
    assert "deploy" not in service
    assert len(service["build"]["args"]) == 2
    for name in service["build"]["args"]:
        assert f"ARG {name}=" in (ROOT / "Dockerfile").read_text()


def test_compose_publishes_beyond_loopback_only_on_request():
    def published(**variables):
        return {port["target"]: port["host_ip"] for port in compose_service(**variables)["ports"]}

    assert published() == {50051: "127.0.0.1", 9090: "127.0.0.1"}
    assert published(LOSSD_PUBLISH="0.0.0.0:50051") == {50051: "0.0.0.0", 9090: "127.0.0.1"}


def test_compose_asks_for_a_token():
    done = attempt(*COMPOSE, "config", env={"PATH": os.environ["PATH"]})
    assert done.returncode != 0
    assert "LOSSD_TOKEN" in done.stderr


def test_the_workflow_is_valid():
    run("actionlint", ROOT / ".github/workflows/ci.yml")


def test_the_alerts_fire_when_they_should():
    cases = ROOT / "tests/deploy/alerts_test.yaml"
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", cases)
    tests = yaml.safe_load(cases.read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if "exp_alerts" in check}
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert fired == {rule["alert"] for rule in group["rules"]}
