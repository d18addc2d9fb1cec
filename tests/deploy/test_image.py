"""The CPU image, run as `docker run` and as the chart's Pods would run it."""

import base64
import contextlib
import json
import os
import re
import shutil

import numpy as np
import pytest

from .containers import Container, build_image
from .tools import ALERTS, FULL, LEAST, ROOT, eventually, make_certificate, pod_of, render

USER = 10001
# Loopback, but a server on 127.0.0.1 alone would not answer there.
ADDRESS = "127.0.0.2"
LOGITS, LABELS = np.array([[1, 2, 3], [4, 0, -4]], np.float32), np.array([2, 1])


@pytest.fixture(scope="module")
def config():
    return build_image()


@pytest.fixture
def container(config):
    with contextlib.ExitStack() as stack:
        yield Container(config, stack)


@pytest.fixture
def mount(container, tmp_path):
    """Mounts a new folder that the user can write, as a volume with fsGroup is, and returns it."""

    def mount_at(path, read_only=False):
        folder = tmp_path / path.replace("/", "-")
        folder.mkdir()
        os.chown(folder, 0, USER)
        folder.chmod(0o2770)
        container.options.append(f"--volume={folder}:{path}:{'ro' if read_only else 'rw'}")
        return folder

    return mount_at


@pytest.fixture
def work(mount):
    folder = mount("/work")
    np.save(folder / "logits.npy", LOGITS)
    np.save(folder / "labels.npy", LABELS)
    (folder / "token").write_text("secret\n")
    for file in folder.iterdir():
        file.chmod(0o644)
    return folder


def lossctl(*words, port=50051):
    return ["lossctl", f"--server={ADDRESS}:{port}", "--timeout=30s", *words]


def check_a_loss(container, work, *flags, port=50051):
    call = ["cross_entropy", "input=/work/logits.npy", "target=/work/labels.npy"]
    container.run(*lossctl("compute", *call, "--out=/work/loss.npy", *flags, port=port))
    exact = np.log(np.exp(LOGITS.astype(float)).sum(1)) - LOGITS[[0, 1], LABELS]
    assert np.load(work / "loss.npy") == pytest.approx(exact.mean(), rel=1e-6)


def test_with_a_token_it_computes_a_loss_and_is_not_root(container, work):
    container.options.append("--env=LOSSD_TOKEN=secret")
    assert container.config["User"] == f"{USER}:{USER}"
    assert set(container.config["ExposedPorts"]) == {"50051/tcp", "9090/tcp"}
    with container.serving() as server:
        assert server.uid == USER
        check_a_loss(container, work)
        stranger = container.attempt("env", "LOSSD_TOKEN=wrong", *lossctl("status"))
        assert "the token is not the server's" in stranger.stderr


def test_without_authentication_it_refuses_and_says_how_to_start(container):
    done = container.attempt(*container.config["Entrypoint"])
    assert done.returncode == 1
    assert "set LOSSD_TOKEN" in done.stderr


def test_it_is_healthy_only_while_it_serves(container):
    assert not container.is_healthy()
    with container.serving("--allow_unauthenticated", "--shutdown_delay=10m") as server:
        assert container.is_healthy()
        server.terminate()
        eventually(lambda: container.http_status(9090, "/readyz")[0] == 503, lambda: "still ready")
        assert not container.is_healthy()


def test_with_no_flag_for_it_checkpoints_go_to_a_volume(container, mount):
    (folder,) = container.config["Volumes"]
    volume = mount(folder)
    with container.serving("--allow_unauthenticated"):
        container.run(*lossctl("create", "table", "4,2"))
    assert list(volume.glob("*-auto"))
    with container.serving("--allow_unauthenticated"):
        assert "table" in container.run(*lossctl("list"))


def test_it_has_both_programs_and_nothing_of_the_build(container):
    assert container.run("ls", "/usr/local/bin").split() == ["lossctl", "lossd"]
    container.run("sh", "-c", "! command -v g++ && ! test -e /src")


def test_the_server_has_every_metric_that_an_alert_reads(container):
    with container.serving("--allow_unauthenticated"):
        container.run(*lossctl("status"))
        _, text = container.http_status(9090, "/metrics")
    served = set(re.findall(r"^lossd_\w+", text, re.MULTILINE))
    assert set(re.findall(r"lossd_\w+", ALERTS.read_text())) <= served


class Pod:
    """Does for the rendered Pod what a kubelet would: its volumes, variables and probes."""

    def __init__(self, container, mount, values, secrets):
        objects = render(values)
        spec = pod_of(objects)["spec"]
        (self.spec,), self.container = spec["containers"], container
        assert "command" not in self.spec
        self.ports = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        self.grpc_port = self.ports[objects["Service"]["spec"]["ports"][0]["targetPort"]]

        security = spec["securityContext"]
        container.options.append("--user={runAsUser}:{runAsGroup}".format(**security))
        container.options += ["--env={name}={value}".format(**v) for v in self.spec.get("env", [])]
        self.volumes = {
            volume["name"]: mount(volume["mountPath"], volume.get("readOnly", False))
            for volume in self.spec.get("volumeMounts", [])
        }
        for volume in spec.get("volumes", []):
            for source in volume.get("projected", {}).get("sources", []):
                for item in source["secret"]["items"]:
                    file = self.volumes[volume["name"]] / item["path"]
                    shutil.copyfile(secrets[source["secret"]["name"]][item["key"]], file)
                    os.chown(file, 0, security["fsGroup"])
                    file.chmod(volume["projected"]["defaultMode"])

    def serving(self):
        return self.container.serving(*self.spec["args"])

    def probes(self):
        """The answers to the startup, liveness and readiness probes."""
        asks = [
            self.spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        ]
        return [self.container.http_status(self.ports[ask["port"]], ask["path"])[0] for ask in asks]


def test_a_stateless_pod_serves_its_weights_over_mutual_tls(container, mount, work):
    certificate, key = make_certificate(work, "server")
    client_certificate, client_key = make_certificate(work, "client")
    for file in (certificate, client_certificate, client_key):
        file.chmod(0o644)
    secrets = {
        "token": {"token": work / "token"},
        "server": {"tls.crt": certificate, "tls.key": key},
        "clients": {"ca.crt": client_certificate},
    }
    values = {**FULL["stateless"], "gpus": {"count": 0}, "shutdown": {"delaySeconds": 600}}
    pod = Pod(container, mount, values, secrets)

    weights = pod.volumes["weights"]
    (weights / "models").mkdir()
    (weights / "models").chmod(0o755)
    with container.serving("--allow_unauthenticated"):
        for name, file in {"head": "head", "table": "models/base"}.items():
            container.run(*lossctl("create", name, "4,2"))
            container.run(*lossctl("get", name, "/work/made.safetensors"))
            (work / "made.safetensors").rename(weights / f"{file}.safetensors")

    tls = ["--tls_ca=/work/server.crt", "--tls_server_name=server"]
    token = ["--token_file=/work/token"]
    identity = ["--tls_cert=/work/client.crt", "--tls_key=/work/client.key"]
    with pod.serving() as server:
        assert pod.probes() == [200, 200, 200]
        assert "needs a token" in container.attempt(*lossctl("list", *tls, *identity)).stderr
        assert "client certificate" in container.attempt(*lossctl("list", *tls, *token)).stderr
        listed = container.run(*lossctl("list", *tls, *token, *identity))
        assert {"head", "table"} <= set(listed.split())

        server.terminate()
        eventually(lambda: pod.probes() == [200, 200, 503], pod.probes)
        check_a_loss(container, work, *tls, *token, *identity, port=pod.grpc_port)


def test_a_training_pod_restores_from_its_volume(container, mount, work):
    pod = Pod(container, mount, FULL["training"], {"token": {"token": work / "token"}})
    with pod.serving():
        assert pod.probes() == [200, 200, 200]
        container.run(*lossctl("create", "table", "4,2", "--token_file=/work/token"))
    assert list(pod.volumes["data"].glob("*-auto/residents.safetensors"))
    with pod.serving():
        assert "table" in container.run(*lossctl("list", "--token_file=/work/token"))


def test_a_pod_that_cannot_use_its_gpu_does_not_serve_without_it(container, mount):
    pod = Pod(
        container,
        mount,
        {**LEAST, "auth": {"allowUnauthenticated": True, "allowPlainText": True}},
        {},
    )
    done = container.attempt(*container.config["Entrypoint"], *pod.spec["args"])
    assert done.returncode == 1
    assert "cuda:0" in done.stderr


def test_grpcurl_computes_as_the_manual_says(container, mount):
    manual = (ROOT / "docs/inference.md").read_text()
    (command,) = re.findall(r"^```sh\n(grpcurl.*?)\n```", manual, re.M | re.S)
    shutil.copy(shutil.which("grpcurl"), mount("/tools"))
    with container.serving("--allow_unauthenticated"):
        reply = json.loads(container.run("sh", "-c", f"/tools/{command}"))
    (offsets,) = reply["raw_output_contents"]
    assert np.frombuffer(base64.b64decode(offsets), np.int64).tolist() == [0, 3, 7]
