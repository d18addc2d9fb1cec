"""What the chart renders, and what it refuses."""

import json
import re

import pytest
import yaml

from .tools import ALERTS, CHART, FULL, LEAST, ROOT, helm_template, pod_of, render, run

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
AUTOSCALING = {"autoscaling": {"enabled": True}}


def container_of(values):
    return pod_of(render(values))["spec"]["containers"][0]


@pytest.mark.parametrize("mode", FULL)
def test_it_passes_helms_lint(mode):
    run("helm", "lint", "--strict", CHART, f"--values={ROOT}/tests/deploy/{mode}.yaml")


def test_it_has_the_servers_version():
    version = re.search(r"project\(lossd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert container_of(LEAST)["image"] == f"registry.example/lossd:{version}"


def test_the_schema_has_each_value_and_no_other():
    def compare(schema, values):
        assert set(schema["properties"]) - {"global"} == set(values)
        assert schema["additionalProperties"] is False
        for name, part in schema["properties"].items():
            if "properties" in part:
                compare(part, values[name])

    compare(json.loads((CHART / "values.schema.json").read_text()), DEFAULTS)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"replica": 2}, "'replica' not allowed"),
        ({"auth": {"tokenSecrte": "token"}}, "'tokenSecrte' not allowed"),
        ({"resources": {"limit": {"cpu": 1}}}, "'limit' not allowed"),
        ({"mode": "train"}, "one of 'stateless', 'training'"),
        ({"storage": {"size": "100GB"}}, "/storage/size"),
        ({"extraArgs": ["--log_level debug"]}, "/extraArgs/0"),
        # The API server would drop the misspelt key, and so admit every namespace.
        ({"networkPolicy": {"clients": [{"namespaceSelector": {"team": "ml"}}]}}, "'team' not"),
        ({"image": {}}, "image.repository is empty"),
        ({"auth": {}}, "Fix: set auth.tokenSecret"),
        ({"auth": {"tlsSecret": "server"}}, "Fix: set auth.tokenSecret"),
        ({"auth": {"tokenSecret": "token"}}, "as plain text. Fix: set auth.tlsSecret"),
        ({"auth": {"tlsSecret": "server", "allowPlainText": True}}, "no effect beside TLS"),
        ({"auth": {"clientCaSecret": "clients"}}, "Fix: set auth.tlsSecret"),
        ({"auth": {"tokenSecret": "token", "allowUnauthenticated": True}}, "has no effect"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "Fix: set gpus.count"),
        ({"load": {"files": ["head.safetensors"]}}, "load.files and load.volume"),
        ({"load": {"volume": {"emptyDir": {}}}}, "load.files and load.volume"),
        ({**AUTOSCALING, "mode": "training"}, "training servers that hold weights"),
        ({**AUTOSCALING, "replicas": 9}, "from 1 to autoscaling.maxReplicas"),
        ({**AUTOSCALING, "replicas": 0}, "from 1 to autoscaling.maxReplicas"),
        ({**AUTOSCALING, "resources": {"requests": {"cpu": None}}}, "set resources.requests.cpu."),
        ({"extraArgs": ["--data_dir=/data"]}, "Fix: set mode to training"),
        ({"extraArgs": ["--shutdown_delay=1m"]}, "Fix: set shutdown.delaySeconds"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "by which the Pods are selected"),
    ],
)
def test_bad_values_are_refused(values, words):
    done = helm_template({**LEAST, **values})
    assert done.returncode != 0
    assert words in done.stderr


@pytest.mark.parametrize("release", ["1st", "a.b", "x" * 47])
def test_a_name_that_its_pods_could_not_have_is_refused(release):
    assert "cannot name a Service" in helm_template(LEAST, release).stderr


@pytest.mark.parametrize("mode", FULL)
def test_everything_selects_the_pods_of_its_own_release_alone(mode):
    values = {**FULL[mode], "monitoring": {"enabled": True}}
    objects = render(values, "one")
    own, others = (
        pod_of(found)["metadata"]["labels"] for found in (objects, render(values, "two"))
    )
    for selector in (
        objects["Service"]["spec"]["selector"],
        objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        objects["PodMonitor"]["spec"]["selector"]["matchLabels"],
    ):
        assert selector.items() <= own.items()
        assert not selector.items() <= others.items()


def test_dns_gives_each_pods_address():
    stateless, training = render(FULL["stateless"]), render(FULL["training"])
    assert [found["Service"]["spec"]["clusterIP"] for found in (stateless, training)] == [
        "None"
    ] * 2
    assert "publishNotReadyAddresses" not in stateless["Service"]["spec"]
    assert training["StatefulSet"]["spec"]["serviceName"] == training["Service"]["metadata"]["name"]


def test_the_grace_period_outlasts_the_delay_or_the_checkpoint():
    graces = [pod_of(render(FULL[mode]))["spec"]["terminationGracePeriodSeconds"] for mode in FULL]
    assert graces == [5 + 30, 900 + 30]


def test_a_pod_names_the_gpus_that_it_asks_for():
    container = container_of(FULL["stateless"])
    assert container["resources"]["limits"]["nvidia.com/mig-1g.10gb"] == 2
    assert "--devices=cuda:0,cuda:1" in container["args"]
    assert "env" not in container


def test_devices_in_the_extra_flags_replace_the_charts_own():
    args = container_of({**LEAST, "extraArgs": ["--devices=cuda:0,cpu:1"]})["args"]
    assert [flag for flag in args if "--devices" in flag] == ["--devices=cuda:0,cpu:1"]


def test_a_pod_that_asks_for_no_gpu_is_shown_none():
    container = container_of(FULL["training"])
    assert container["resources"] == DEFAULTS["resources"]
    assert container["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def test_the_network_policy_opens_each_port_to_its_own_peers_and_none_to_all():
    def opened(**peers):
        policy = render({**LEAST, "networkPolicy": peers})["NetworkPolicy"]["spec"]
        return {rule["ports"][0]["port"]: rule["from"] for rule in policy.get("ingress", [])}

    clients, scrapers = (DEFAULTS["networkPolicy"][name] for name in ("clients", "scrapers"))
    assert opened() == {50051: clients, 9090: scrapers}
    assert opened(scrapers=[]) == {50051: clients}
    assert opened(clients=[], scrapers=[]) == {}


def test_the_alerts_watch_the_job_of_their_own_release(tmp_path):
    objects = render({**LEAST, "monitoring": {"enabled": True, "labels": {"release": "watch"}}})
    monitor, rules = objects["PodMonitor"], objects["PrometheusRule"]
    assert [found["metadata"]["labels"]["release"] for found in (monitor, rules)] == ["watch"] * 2
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["relabelings"][0]["replacement"] == "ml/lossd"

    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    (group,) = rules["spec"]["groups"]
    assert len(group["rules"]) == ALERTS.read_text().count("- alert:")
    for rule in group["rules"]:
        selectors = re.findall(r"\b(?:up|(?:lossd|process)_\w+)(\{[^,}]*)?", rule["expr"])
        assert set(selectors) == {'{job="ml/lossd"'}


def test_the_manuals_values_are_accepted_and_it_names_each_alert():
    manual = (ROOT / "docs/deploy.md").read_text()
    examples = re.findall(r"^```yaml\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    kinds = {kind for example in examples for kind in render(yaml.safe_load(example))}
    assert {"Deployment", "StatefulSet"} <= kinds
    assert set(re.findall(r"Lossd\w+", manual)) == set(re.findall(r"Lossd\w+", ALERTS.read_text()))


def test_a_claim_of_weights_is_read_only_so_that_its_files_keep_their_group():
    volumes = {each["name"]: each for each in pod_of(render(FULL["stateless"]))["spec"]["volumes"]}
    assert volumes["weights"]["persistentVolumeClaim"] == {"claimName": "weights", "readOnly": True}
