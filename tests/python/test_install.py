"""Both clients, installed as a user would, and used from outside the checkout."""

import math
import os
import shutil
import sys

import pytest

from harness import BUILD, ROOT, run

pytestmark = pytest.mark.once

USE_THE_PACKAGE = """if True:
    import sys, lossd
    assert lossd.__file__.startswith(sys.prefix), lossd.__file__
    client = lossd.connect(sys.argv[1])
    print(client.compute("cross_entropy", {"input": [[0.0, 0.0]], "target": [1]}).output)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_python_package_installs_and_computes_a_loss(server, tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "client/python", repository / "client/python")
    run(sys.executable, "-m", "venv", tmp_path / "venv", **outside)
    python = tmp_path / "venv/bin/python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", repository / "client/python", **outside)
        (requirement,) = tmp_path.glob("lossd-*-py3-none-any.whl")
    else:
        identity = "-c", "user.name=lossd tests", "-c", "user.email=tests@lossd.invalid"
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "The package"]):
            run("git", *identity, *words, cwd=repository)
        requirement = f"git+file://{repository}#subdirectory=client/python"
    run(python, "-m", "pip", "install", "--no-compile", requirement, **outside)
    loss = run(python, "-c", USE_THE_PACKAGE, server.address, **outside)
    assert float(loss) == pytest.approx(math.log(2))
    (package,) = tmp_path.glob("venv/lib/*/site-packages/lossd")
    assert all(
        (package / name).exists() for name in ("py.typed", "torch/nn.py", "v1/errors_pb2.pyi")
    )


def test_find_package_finds_the_cpp_client(server, client, tmp_path):
    prefix, project = tmp_path / "prefix", tmp_path / "project"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    shutil.copytree(ROOT / "tests/consumer", project)
    # With nothing but the prefix: no folder on PATH may lead CMake to the libraries.
    flags = (
        "-GNinja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        "-DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF",
    )
    tools = (
        f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}",
        f"-DCMAKE_CXX_COMPILER={shutil.which('g++')}",
    )
    run("cmake", "-S", project, "-B", project / "build", *flags, *tools)
    run("cmake", "--build", project / "build")
    loss = run(project / "build/consumer", server.address).split()[0]
    arguments = {"input": [[2, 0.5, -1], [0, 1, 0]], "target": [0, 2]}
    expected = client.compute("cross_entropy", arguments, {"label_smoothing": 0.1}).output
    assert float(loss) == pytest.approx(expected, rel=1e-5)
    assert "cpu:1" in run(prefix / "bin/lossctl", "status", f"--server={server.address}")
