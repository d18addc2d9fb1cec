import pytest

import lossd
from harness import (
    FIRST,
    GPUS,
    SECOND,
    Server,
    environment,
    eventually,
    hold_to_the_cpus_bits,
    memory_used,
)

pytest.register_assert_rewrite("accuracy", "twins")

# No simulator can stand in for PyTorch's own use of CUDA.
collect_ignore = [] if GPUS == "real" else ["test_cuda_torch.py"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and session.config.getoption("--no-skips"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def server():
    flags = [f"--pools=default={FIRST},{SECOND};a={FIRST};b={SECOND}", "--cpu_threads=2"]
    if not GPUS:
        flags.append("--devices=cpu:0,cpu:1")
    with Server(
        *flags, "--memory_limit=2GiB", "--lease_grace=1s", env=environment(GPUS)
    ) as running:
        yield running


@pytest.fixture
def client(server):
    """Every test must leave the server with no memory in use but its residents'."""
    with server.connect() as connected:
        if GPUS:
            hold_to_the_cpus_bits(connected)
        yield connected
    with server.connect() as cleaner:
        for resident in cleaner.list():
            try:
                resident.delete()
            except lossd.Error as error:
                if error.reason != "TENSOR_NOT_FOUND":  # Its lease may have ended since.
                    raise
        eventually(lambda: memory_used(cleaner) == 0)


@pytest.fixture
def lt(client):
    import lossd.torch

    lossd.torch.set_client(client)
    yield lossd.torch
    lossd.torch.set_client(None)
