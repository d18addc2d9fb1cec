"""client.empty(), whose arrays the server reads where they lie."""

import gc

import numpy as np
import pytest
import torch

from harness import Server, bits, eventually, refused
from lossd import _request
from test_shared_memory import LOSS, is_shared, local, regions_of  # noqa: F401

pytestmark = pytest.mark.once


@pytest.fixture
def sharing(local):  # noqa: F811
    with local.connect() as client:
        yield local, client


def loss_of(client, logits):
    arguments = {"input": logits, "target": LOSS["target"][: len(logits)]}
    return bits(client.compute("cross_entropy", arguments, wrt=["input"]))


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[1:], np.s_[16:299]])
def test_an_array_or_a_run_of_its_rows_is_not_copied(sharing, monkeypatch, rows):
    client = sharing[1]
    logits = client.empty(LOSS["input"].shape)
    for scale in (1, 2):
        logits[:] = scale * LOSS["input"]
        expected = loss_of(client, logits[rows].copy())
        with monkeypatch.context() as patch:
            patch.setattr(_request, "_share", None)
            assert loss_of(client, logits[rows]) == expected
        assert (logits == scale * LOSS["input"]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), 5, torch.Size([2, 3])])
def test_a_type_of_pytorchs_gives_a_tensor(sharing, dtype, shape):
    tensor = sharing[1].empty(shape, dtype)
    assert tensor.fill_(1).equal(torch.ones(shape, dtype=dtype))
    assert tensor.dtype == dtype
    assert not tensor.numel() or is_shared(tensor.reshape(-1).view(torch.uint8).numpy())


def test_its_region_lasts_as_long_as_any_view(sharing):
    server, client = sharing
    view = client.empty((4, 3), torch.float32)[1:]
    gc.collect()
    assert regions_of(server) == 1
    del view
    eventually(lambda: regions_of(server) == 0)


def test_past_the_limit_or_without_sharing_it_is_an_ordinary_array(sharing, client):
    arrays = [sharing[1].empty(3) for _ in range(65)]
    assert [is_shared(array) for array in arrays] == [True] * 64 + [False]
    assert not is_shared(client.empty(3))


def test_it_outlives_its_server_and_is_then_copied(tmp_path_factory):
    listen = f"unix:{tmp_path_factory.mktemp('s')}/s"
    with Server("--shared_memory", listen=listen) as server:
        client = server.connect()
        logits = client.empty(LOSS["input"].shape)
        logits[:] = LOSS["input"]
        expected = loss_of(client, logits)
    with Server("--shared_memory", listen=listen), client:
        assert loss_of(client, logits) == expected
    assert (logits == LOSS["input"]).all()


def test_a_bad_type_or_shape_is_refused(sharing):
    with refused("DTYPE_MISMATCH", "dtype"):
        sharing[1].empty(3, "complex64")
    with pytest.raises(ValueError, match="negative"):
        sharing[1].empty((2, -1))
