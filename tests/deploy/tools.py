"""Runs programs, each for a bounded time, and renders the chart."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/lossd"
ALERTS = CHART / "files/alerts.yaml"

# The least that the chart accepts, and each mode with every value that it takes.
LEAST = {
    "image": {"repository": "registry.example/lossd"},
    "auth": {"tokenSecret": "token", "allowPlainText": True},
}
FULL = {
    mode: yaml.safe_load((ROOT / f"tests/deploy/{mode}.yaml").read_text())
    for mode in ("stateless", "training")
}


@contextlib.contextmanager
def started(*command, **keywords):
    """A process that ends with the block, as do its children."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, text=True, start_new_session=True, **keywords) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def attempt(*command, stdin="", timeout=120, **keywords):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with started(*command, **pipes, **keywords) as process:
        output, errors = process.communicate(stdin, timeout)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def run(*command, **keywords):
    """Returns the standard output of a command that must succeed."""
    done = attempt(*command, **keywords)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def eventually(condition, explain, seconds=60):
    """Returns the condition's first true value, or fails with the text of `explain()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return value


def helm_template(values, release="lossd"):
    command = ["helm", "template", release, CHART, "--namespace=ml", "--values=-"]
    return attempt(*command, stdin=yaml.safe_dump(values))


def render(values, release="lossd"):
    """The chart's objects, by kind."""
    done = helm_template(values, release)
    assert done.returncode == 0, done.stderr
    return {found["kind"]: found for found in yaml.safe_load_all(done.stdout) if found}


def pod_of(objects):
    return (objects.get("Deployment") or objects["StatefulSet"])["spec"]["template"]


def make_certificate(folder, name):
    """Returns the paths of a certificate for `name`, which is its own authority, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"],
        *["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"],
        *["-out", certificate, "-keyout", key],
    )
    return certificate, key
