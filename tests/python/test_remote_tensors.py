"""A remote weight, and the tensors of a state_dict, against plain ones."""

import copy
import io
import re

import numpy as np
import pytest
import torch
from torch.nn import init
from torch.nn.utils import parametrize
from torch.testing import assert_close

from harness import memory_used

ROWS = 5000  # Enough for two shards.
START = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[4999, 3], [3, -2]])


@pytest.fixture(params=[False, True], ids=["whole", "sharded"])
def tables(lt, request):
    ours = lt.nn.Embedding.from_pretrained(START, False, sharded=request.param)
    return ours, torch.nn.Embedding.from_pretrained(START.clone(), False)


@pytest.fixture
def downloads(client, monkeypatch):
    """The bytes of each."""
    sizes, exchange = [], client._transport.exchange

    def counted(method, *words, **keywords):
        result = exchange(method, *words, **keywords)
        sizes.extend([result.nbytes] if method == "ReadTensor" else [])
        return result

    monkeypatch.setattr(client._transport, "exchange", counted)
    return sizes


READS = [
    "w[7]", "w[-1, 2]", "w[4090:4100]", "w[5:1]", "w[::1000, 1:]", "w[IDS]", "w[IDS, 1]", "w[[]]",
    "w[[3, 1]]", "w[START[:, 0] > 3]", "w[START > 3]", "w[:, 1]", "w[None, 2]", "w[np.int64(2)]",
    "w.T @ w", "w.norm()", "w.half()", "w.double()", "w.max(0).indices", "torch.cat([w, w])",
    "torch.zeros_like(w)", "w.new_ones(2)", "w.detach().cpu().numpy()", "np.asarray(w.data)",
    "w.tolist()[9]", "(len(w), w.shape, w.numel(), w.stride())", "w.clone()", "w == w",
    "torch.nn.functional.linear(START[:2], w)", "torch.nn.functional.embedding(IDS.abs(), w)",
]  # fmt: skip

WRITES = [
    "w[3].zero_()", "w.data[4095:4097] = 2", "w[IDS] = START[0]", "w[IDS[0], 1:] += 1",
    "w[START[:, 0] > 3] = 0", "w[:] = START[0]", "w[:, 1] *= 2", "w.mul_(2).add_(1)", "w.data += w",
    "w.copy_(START.flip(0).half())", "w.T[0].fill_(3)", "w.view(-1)[::7].neg_()", "w.fill_(np.inf)",
    "torch.add(START, 1, out=w)", "torch._foreach_lerp_([w], [START * 3], 0.5)", "init.eye_(w)",
    "init.constant_(w, 0.5)", "init.zeros_(w)", "w.data = START * 2", "w.data = START[:9].half()",
    "w.data = torch.cat([w, w[:2]])", "w.index_fill_(0, IDS[0], 1)",
    "w.copy_(copy.deepcopy(w).neg_())", "w[1:9:2].zero_()", "init.ones_(w.data[::1000])",
    "w.set_(START * 2)", "w.t_().t_()", "w.data = START[:3].clone(); w.t_()",
    "old = w.data; w.data = START * 2; w.data = old", "row = w[2]; w.mul_(2); row.add_(1)",
    "saved = m.state_dict(); w.mul_(2); saved['weight'][1:].sub_(1)",
    "saved = m.state_dict(); m.half(); m.float(); m.load_state_dict(saved)",
]  # fmt: skip


def test_reading_gives_what_a_plain_weight_gives(tables):
    for code in READS:
        for has_grad in (False, True):
            with torch.set_grad_enabled(has_grad):
                ours, theirs = (eval(code, globals() | {"w": table.weight}) for table in tables)
            assert_close(ours, theirs, msg=lambda m, code=code: f"{code}: {m}")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writing_does_what_it_does_to_a_plain_weight(tables, mode):
    for code in WRITES:
        ours, theirs = copy.deepcopy(tables)
        with torch.no_grad() if re.search(r"data =|half|et_|\.t_", code) else mode():
            for table in (ours, theirs):
                exec(code, globals() | {"m": table, "w": table.weight})
        assert_close(ours.weight.pull(), theirs.weight.data, rtol=0, atol=0, msg=code)


def test_a_write_through_a_view_that_autograd_made_counts(tables):
    for table in tables:
        table.weight[3].data.zero_()
        table.weight.T.detach()[1] = 2
    assert tables[0].weight.pull().equal(tables[1].weight)


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("w.data.t_()", "to the parameter itself"),
        ("torch._foreach_mul_([w.data[:4], w.data[2:]], 2)", "one view at a time"),
    ],
)
def test_a_write_that_would_be_lost_is_refused(tables, code, says):
    with pytest.raises(RuntimeError, match=says):
        exec(code, globals() | {"w": tables[0].weight})
    assert tables[0].weight.pull().equal(START)


@pytest.mark.parametrize("how", ["by data", "by assignment"])
def test_weights_that_pytorch_would_give_one_storage_are_not_trained_apart(lt, how):
    pair = torch.nn.ModuleList([lt.nn.Embedding(4, 3), lt.nn.Embedding(4, 3)])
    if how == "by data":
        pair[1].weight.data = pair[0].weight.data
    else:
        pair.load_state_dict(dict.fromkeys(pair.state_dict(), START[:4].clone()), assign=True)
    optimizer = lt.optim.SGD(pair.parameters())
    pair[0](torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="Tie them"):
        optimizer.step()
    pair[1].weight.data = pair[0].weight.data.clone()
    optimizer.step()


def test_a_parametrization_can_be_trained_and_merged(lt, tables):
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    for table, optim in zip(tables, [lt.optim, torch.optim], strict=True):
        parametrize.register_parametrization(table, "weight", Doubled())
        optimizer = optim.SGD(table.parameters(), lr=1)
        table(IDS[0]).sum().backward()
        optimizer.step()
        parametrize.remove_parametrizations(table, "weight")
    assert_close(tables[0].weight.pull(), tables[1].weight.data)


def test_a_bad_row_is_named_as_pytorch_names_it(tables):
    with pytest.raises(IndexError, match="index 5000 is out of bounds for dimension 0 with size"):
        tables[0].weight[torch.tensor([1, ROWS])]


def test_rows_starts_casts_and_copies_need_no_download_of_the_table(lt, tables, downloads):
    table, before = tables[0], lt.set_pull_limit(100)
    try:
        for start, mean, std in [
            (lambda w: init.normal_(w, 1, 0.5), 1, 0.5),
            (lambda w: w.data.uniform_(2, to=4), 3, 3**-0.5),
            (init.xavier_uniform_, 0, (2 / (ROWS + 3)) ** 0.5),
            (init.kaiming_uniform_, 0, (2 / 3) ** 0.5),
            (init.kaiming_normal_, 0, (2 / 3) ** 0.5),
        ]:
            start(table.weight)
            rows = table(torch.arange(ROWS))
            assert (rows.mean().item(), rows.std().item()) == pytest.approx(
                (mean, std), abs=std / 30
            )
        table.weight.data[4].zero_()
        other = copy.deepcopy(table).to(torch.bfloat16)
        table.weight.data.copy_(other.weight)
        assert (
            table.weight.detach()
            .half()[3:5]
            .equal(rows[3:5].bfloat16().half() * torch.tensor([[1], [0]]))
        )
        assert max(downloads) <= 12
        with pytest.raises(RuntimeError, match=r"set_pull_limit\(60000\)"):
            table.weight.mean()
        assert table.weight.pull().shape == table.state_dict()["weight"].shape == (ROWS, 3)
    finally:
        lt.set_pull_limit(before)


def test_a_start_follows_pytorchs_seed_and_not_the_layout(lt):
    drawn = []
    for sharded, seed in [(False, 1), (True, 1), (False, 2)]:
        weight = lt.nn.Embedding(ROWS, 3, sharded=sharded).weight
        drawn.append(init.normal_(weight, generator=torch.Generator().manual_seed(seed)).pull())
    assert drawn[0].equal(drawn[1])
    assert not drawn[0].equal(drawn[2])


def test_a_cast_frees_the_old_values_and_keeps_the_training(client, lt, tables):
    table = tables[0]
    optimizer = lt.optim.SGD(table.parameters(), lr=1, momentum=0.5)
    for dtype in (torch.bfloat16, torch.float32):
        table(IDS[0]).sum().backward()
        table.to(dtype)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(table.weight[3], START[3] - 2.5, rtol=0, atol=0.03)
    assert memory_used(client) == 2 * START.nbytes


def test_a_state_dict_follows_its_weights_and_a_copy_of_it_does_not(lt, tables):
    table = tables[0]
    optimizer = lt.optim.SGD(table.parameters(), lr=1)
    live = table.state_dict()
    kept = copy.deepcopy(live)
    table(IDS[0]).sum().backward()
    optimizer.step()
    assert (type(kept["weight"]), type(live["weight"] + 1)) == (torch.Tensor, torch.Tensor)
    assert kept["weight"].equal(START)
    assert live["weight"][3].equal(START[3] - 1)
    with pytest.raises(ValueError, match="read-only"):
        live["weight"].numpy()[0] = 0


def test_tied_weights_are_saved_once_as_plain_tensors_even_after_the_client_has_closed(client, lt):
    table = lt.nn.Embedding.from_pretrained(START, False)
    saved = torch.nn.ModuleList([table, lt.nn.Linear.from_pretrained(table.weight)]).state_dict()
    client.close()
    file = io.BytesIO()
    torch.save(saved, file)
    assert file.tell() < 1.1 * START.nbytes
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [(type(t), t.equal(START)) for t in loaded.values()] == [(torch.Tensor, True)] * 2


def test_a_state_dict_sees_what_another_client_has_written(server, lt):
    table = lt.nn.Embedding.from_pretrained(START, name="words")
    earlier = table.state_dict()
    with server.connect() as other:
        other.get("words.weight").write(np.zeros((ROWS, 3), np.float32))
    assert not table.state_dict()["weight"].any()
    assert not earlier["weight"].any()
