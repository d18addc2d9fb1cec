"""The manual's examples run as written, but for the server's address."""

import os
import re

import numpy as np
import pytest

import lossd.torch
from harness import LOSSCTL, ROOT, Server, refused, run

pytestmark = pytest.mark.once


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [text for tag, text in found if tag == language]


@pytest.fixture
def execute(server, client):
    names = {}
    yield lambda code: exec(
        compile(code.replace("127.0.0.1:50051", server.address), "train.py", "exec"), names
    )
    lossd.torch.set_client(None)


def test_the_readmes_example_raises_the_readmes_error(execute):
    (_, code), (message,) = blocks("README.md", "python"), blocks("README.md", "")
    with refused("DEVICE_MISMATCH", "weight") as caught:
        execute(code)
    assert str(caught.value) == message.strip()


def test_the_python_examples(execute, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{LOSSCTL.parent}:{os.environ['PATH']}")
    for code in blocks("docs/python.md", "python") + blocks("client/python/README.md", "python"):
        execute(code)
    assert [resident.name for resident in client.list()] == [
        "class_weight",
        "head",
        "rows",
        "table",
    ]


def test_the_training_examples(execute, client):
    for code in blocks("docs/training.md", "python"):
        execute(code)
    assert [client.get(name).version for name in ("items.weight", "weights")] == [4, 2]


def test_the_example_of_many_tables(execute):
    (code,) = blocks("docs/tables.md", "python")
    execute(code + "assert bags.shape == (64, 48) and optimizer.steps == 3")


def test_the_example_of_remote_weights(execute, capsys):
    execute(*blocks("docs/weights.md", "python"))
    assert capsys.readouterr().out == "torch.Size([1002, 16]) 0.0\n"


def test_the_example_of_heads(execute):
    (code,) = blocks("docs/heads.md", "python")
    execute(code + "assert classes.shape == (32, 5) and (entropy > 0).all() and reverse_kl > 0")


def test_the_example_of_precision(execute):
    (code,) = blocks("docs/precision.md", "python")
    execute(code + "assert 7 < loss < 10")


def test_the_example_of_jobs(capsys):
    (code,) = blocks("docs/jobs.md", "python")
    with Server() as server:
        exec(code.replace("127.0.0.1:50051", server.address), {})
    assert capsys.readouterr().out == "1600\n"


def test_the_example_of_resuming(tmp_path, monkeypatch):
    (code,), names = blocks("docs/checkpoints.md", "python"), {}
    monkeypatch.chdir(tmp_path)
    with Server("--data_dir=data") as server:
        exec(code.replace("127.0.0.1:50051", server.address), names)
        assert names["optimizer"].steps == 1
    lossd.torch.set_client(None)


def test_the_error_of_the_errors_page(client):
    with refused("INDEX_OUT_OF_RANGE", "target") as caught:
        client.compute("cross_entropy", {"input": np.eye(3, dtype=np.float32), "target": [1, 3, 2]})
    assert [f"{caught.value}\n"] == blocks("docs/errors.md", "")


def test_the_lossctl_examples(server, client, tmp_path):
    np.save(tmp_path / "weights.npy", np.ones(3, np.float32))
    np.save(tmp_path / "logits.npy", np.eye(3, dtype=np.float32))
    np.save(tmp_path / "labels.npy", np.arange(3))
    (script,) = [text for text in blocks("docs/commands.md", "sh") if text.startswith("lossctl")]
    alias = 'lossctl() { "$PROGRAM" --server="$ADDRESS" "$@"; }\n'
    environment = {**os.environ, "PROGRAM": LOSSCTL, "ADDRESS": server.address}
    run("bash", "-ec", alias + script, cwd=tmp_path, env=environment)
    assert (tmp_path / "result.safetensors").exists()
