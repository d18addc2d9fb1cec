import pytest

from harness import Server, eventually, memory_used


@pytest.fixture(scope="session")
def server():
    flags = ["--devices=cpu:0,cpu:1", "--pools=a=cpu:0;b=cpu:1", "--cpu_threads=2"]
    with Server(*flags, "--memory_limit=2GiB", "--lease_grace=1s") as running:
        yield running


@pytest.fixture
def client(server):
    """Every test must leave the server with no memory in use but its residents'."""
    with server.connect() as connected:
        yield connected
    with server.connect() as cleaner:
        for resident in cleaner.list():
            resident.delete()
        eventually(lambda: memory_used(cleaner) == 0)


@pytest.fixture
def lt(client):
    import lossd.torch

    lossd.torch.set_client(client)
    yield lossd.torch
    lossd.torch.set_client(None)
