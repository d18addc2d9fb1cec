"""The wheels, installed as a user would, and used from outside the checkout."""

import os
import re
import shutil
import sys

import pytest

from harness import ROOT, SIMULATOR, run
from test_docs import blocks

pytestmark = pytest.mark.once

DESCRIBE = """if True:
    import lossd
    with lossd.serve() as client:
        print(*(f"{name}={each.description}" for name, each in client.describe().devices.items()))
"""


class Installation:
    def __init__(self, folder, *requirements):
        self.folder, self.bin = folder, folder / "venv/bin"
        run(sys.executable, "-m", "venv", folder / "venv")
        outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        run(self.bin / "pip", "install", "--no-compile", *requirements, cwd=folder, env=outside)
        (self.package,) = folder.glob("venv/lib/*/site-packages/lossd_server")

    def run(self, program, *words, **variables):
        return run(self.bin / program, *words, cwd=self.folder, env=variables)

    def check_that_the_readme_trains(self):
        program = blocks("README.md", "python")[0]
        assert len([line for line in program.splitlines() if line]) == 5
        printed = self.run("python", "-c", program, CUDA_VISIBLE_DEVICES="", HOME=self.folder)
        first, *_, last = map(float, printed.split())
        assert last < first / 4


@pytest.fixture(scope="module")
def wheels():
    if not SIMULATOR.exists():
        pytest.skip("the wheel needs nvcc")
    run(ROOT / "scripts/wheel")
    return sorted(ROOT.glob("dist/*.whl"))


@pytest.fixture(scope="module")
def installed(wheels, tmp_path_factory):
    client, server = wheels
    return Installation(tmp_path_factory.mktemp("wheels"), f"{client}[server]", server)


def test_the_two_are_under_50_mb(wheels):
    assert sum(wheel.stat().st_size for wheel in wheels) < 50_000_000


def test_the_readmes_program_trains(installed):
    installed.check_that_the_readme_trains()


def test_both_commands_have_the_packages_version(installed, wheels):
    (version,) = {wheel.name.split("-")[1] for wheel in wheels}
    for program in ("lossd", "lossctl"):
        assert installed.run(program, "--version").strip() == f"lossd {version}"


def test_it_needs_of_the_machine_only_glibc_2_28(installed, wheels):
    assert "manylinux_2_28" in wheels[1].name
    files = [*installed.package.glob("bin/*"), *installed.package.glob("lib/*")]
    headers = run("readelf", "--dynamic", "--version-info", "--wide", *files)
    outside = set(re.findall(r"NEEDED.*\[(.*)\]", headers)) - {file.name for file in files}
    assert all(
        re.match(r"(lib(c|m|dl|pthread|rt|resolv)\.so|ld-linux)", name) for name in outside
    ), outside
    assert max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", headers))) <= 28
    assert set(re.findall(r"R(?:UN)?PATH.*\[(.*)\]", headers)) == {
        "$ORIGIN/../lib",
        "$ORIGIN/../lib:$ORIGIN/../../nvidia/cu13/lib",
    }


def test_namesakes_of_its_libraries_are_not_loaded(installed, tmp_path):
    for name in ("libstdc++.so.6", "libgcc_s.so.1", "libssl.so.3", "libcrypto.so.3", "libz.so.1"):
        (tmp_path / name).write_text("No library at all.")
    assert "lossd" in run(
        installed.package / "bin/lossd", "--version", env={"LD_LIBRARY_PATH": tmp_path}
    )


def test_it_has_the_vector_kernels_and_the_cuda_ones(installed, client):
    fastest = client.describe().devices["cpu:0"].description.split(",")[0]
    devices = installed.run("python", "-c", DESCRIBE, LD_LIBRARY_PATH=SIMULATOR, GPUSIM_DEVICES="1")
    assert f"cpu:0={fastest}," in devices
    assert "cuda:0=" in devices


def test_it_finds_cublas_lt_where_pip_puts_it_and_serves_without(installed, tmp_path):
    shutil.copy(SIMULATOR / "libcudart.so.13", tmp_path)

    def describe():
        return installed.run("python", "-c", DESCRIBE, LD_LIBRARY_PATH=tmp_path, GPUSIM_DEVICES="1")

    assert "no tensor cores" in describe()
    (nvidias := installed.package.parent / "nvidia/cu13/lib").mkdir(parents=True)
    shutil.copy(SIMULATOR / "libcublasLt.so.13", nvidias)
    assert "tensor cores by cuBLASLt" in describe()


def test_the_engines_timer_runs_on_the_wheels_libraries(installed):
    run("tar", "-xzf", ROOT / "dist/for-check-gpu/engine_timer.tar.gz", "-C", installed.package)
    assert "not found" not in run("ldd", installed.package / "bin/engine_timer")


@pytest.mark.slow
def test_pip_builds_the_server_from_a_git_url(tmp_path):
    url = f"git+file://{ROOT}"
    installation = Installation(tmp_path, url, f"{url}#subdirectory=client/python")
    installation.check_that_the_readme_trains()
