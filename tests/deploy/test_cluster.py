"""Installs and upgrades both modes on a real API server, in restricted namespaces."""

import itertools
import shutil

import pytest
import yaml

from .cluster import Namespace, control_plane
from .tools import CHART, FULL, LEAST, ROOT

NUMBERS = itertools.count()
IMAGE = "registry.example/lossd"

# What stateless.yaml refers to, without which its Pods are refused.
CLASSES = """
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: serving}, value: 1}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: nvidia}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: weights-reader}}
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with control_plane(folder) as variables:
        yield variables
    shutil.rmtree(folder)


@pytest.fixture
def namespace(environment):
    made = Namespace(f"test-{next(NUMBERS)}", environment)
    made.kubectl("apply", "--filename=-", stdin=CLASSES)
    made.wait(lambda: "/default" in made.kubectl("get", "serviceaccounts", "--output=name"))
    return made


@pytest.fixture
def next_chart(namespace, tmp_path):
    """The chart as a later release has it, which shows any version in an immutable field."""
    versions = ["--version=9.0.0", "--app-version=9.0.0"]
    namespace.helm("package", CHART, *versions, f"--destination={tmp_path}")
    return tmp_path / "lossd-9.0.0.tgz"


def deploy(namespace, release, chart, mode, tag):
    values = [f"--values={ROOT}/tests/deploy/{mode}.yaml", f"--set-string=image.tag={tag}"]
    return namespace.helm("upgrade", "--install", release, chart, *values)


def names(objects):
    return [found["metadata"]["name"] for found in objects]


def uids(objects):
    return [found["metadata"]["uid"] for found in objects]


@pytest.mark.parametrize(
    "values",
    [
        LEAST,
        {**LEAST, "autoscaling": {"enabled": True}},
        {
            **LEAST,
            "mode": "training",
            "auth": {"allowUnauthenticated": True, "allowPlainText": True},
        },
        *FULL.values(),
    ],
    ids=["least", "autoscaled", "open", *FULL],
)
def test_the_api_server_knows_every_field_and_has_no_warning(namespace, values):
    objects = namespace.helm("template", "lossd", CHART, "--values=-", stdin=yaml.safe_dump(values))
    strictly = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    namespace.kubectl("apply", *strictly, "--filename=-", stdin=objects)


def test_the_namespace_refuses_an_unrestricted_pod(namespace):
    with pytest.raises(AssertionError, match=r"forbidden: violates PodSecurity \"restricted"):
        namespace.kubectl("run", "plain", f"--image={IMAGE}")


def test_an_upgrade_replaces_the_stateless_pods_and_keeps_their_number(namespace, next_chart):
    notes = deploy(namespace, "heads", CHART, "stateless", "1")
    (service,), (autoscaler,) = namespace.get("services"), namespace.get("hpa")
    assert f'"dns:///{names([service])[0]}.{namespace.name}.svc:50051", balance=True' in notes
    target = "{kind}/{name}".format(**autoscaler["spec"]["scaleTargetRef"])
    namespace.kubectl("scale", target, "--replicas=3")  # As the autoscaler would.
    namespace.roll_out(3, f"{IMAGE}:1")
    namespace.wait(lambda: namespace.get("pdb")[0]["status"]["disruptionsAllowed"] == 1)

    deploy(namespace, "heads", next_chart, "stateless", "2")
    namespace.roll_out(3, f"{IMAGE}:2")

    namespace.helm("uninstall", "heads")
    namespace.wait(lambda: not namespace.get("pods"))


def test_the_training_pods_keep_their_volumes_through_upgrade_and_removal(namespace, next_chart):
    release = "x" * 46  # The longest that the chart accepts.
    notes = deploy(namespace, release, CHART, "training", "1")
    namespace.roll_out(2, f"{IMAGE}:1")
    pods, claims = namespace.get("pods"), namespace.get("pvc")
    assert '"{hostname}.{subdomain}.'.format(**pods[0]["spec"]) in notes
    assert names(claims) == [f"data-{name}" for name in names(pods)]
    assert claims[0]["spec"]["resources"]["requests"] == {"storage": "1Ti"}
    assert claims[0]["spec"]["storageClassName"] == "fast"

    deploy(namespace, release, next_chart, "training", "2")
    namespace.roll_out(2, f"{IMAGE}:2")
    namespace.helm("rollback", release)
    namespace.roll_out(2, f"{IMAGE}:1")

    namespace.helm("uninstall", release)
    namespace.wait(lambda: not namespace.get("pods"))
    kept = [claim for claim in namespace.get("pvc") if "deletionTimestamp" not in claim["metadata"]]
    assert uids(kept) == uids(claims)
