"""What a module does when the server has weights of its name."""

import gc

import pytest
import torch

from harness import FIRST, SECOND, refused

START = torch.arange(24.0).view(6, 4)


def train(lt, table):
    optimizer = lt.optim.Adagrad(table.parameters())
    table(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    return optimizer


@pytest.fixture
def trained(lt):
    """The values of "words", whose module has gone after one step."""
    table = lt.nn.Embedding.from_pretrained(START, False, name="words", device=FIRST)
    train(lt, table)
    return table.weight.pull()


def test_a_module_resumes_with_its_state_and_logs_the_step(lt, trained, caplog):
    table = lt.nn.Embedding(6, 4, name="words")
    assert table.resumed
    assert table.weight.pull().equal(trained)
    assert "'words.weight'" in caplog.text
    assert "at step 1" in caplog.text
    for _ in range(2):  # Libraries may make an optimizer twice.
        optimizer = lt.optim.Adagrad(table.parameters())
        state = optimizer.state[table.weight]
        assert (optimizer.steps, state["step"], state["sum"].sum()) == (1, 1, 8)


def test_a_later_optimizer_of_the_same_run_starts_afresh_as_in_pytorch(lt):
    table = lt.nn.Embedding(6, 4, name="words")
    train(lt, table)
    table.zero_grad()
    optimizer = train(lt, table)
    assert (optimizer.steps, optimizer.state[table.weight]["sum"].sum()) == (1, 8)


def test_an_optimizer_of_another_kind_does_not_drop_an_earlier_runs_state(lt, trained):
    table = lt.nn.Embedding(6, 4, name="words")
    with refused("RANKS_DISAGREE", "parameters", says="leave_group"):
        lt.optim.AdamW(table.parameters())
    table.weight.resident.leave_group()
    assert lt.optim.AdamW(table.parameters()).steps == 0


@pytest.mark.parametrize(
    "start",
    [
        torch.nn.init.normal_,
        torch.nn.init.orthogonal_,
        lambda weight: weight.data.copy_(START),
        lambda weight: setattr(weight, "data", START),
    ],
)
def test_the_code_that_gives_a_model_its_start_does_not_wipe_what_it_resumed(lt, trained, start):
    table = lt.nn.Embedding(6, 4, name="words")
    with pytest.raises(RuntimeError, match='if_exists="replace"'):
        start(table.weight)
    assert table.weight.pull().equal(trained)
    table.resumed = False
    start(table.weight)
    assert not table.weight.pull().equal(trained)


def test_pretrained_values_are_never_ignored_unasked(lt, trained):
    with refused("TENSOR_EXISTS", "name", says=["other values", 'if_exists="resume"']):
        lt.nn.Embedding.from_pretrained(START, name="words")
    resumed = lt.nn.Embedding.from_pretrained(START, name="words", if_exists="resume")
    assert resumed.weight.pull().equal(trained)
    replaced = lt.nn.Embedding.from_pretrained(START, False, name="words", if_exists="replace")
    assert replaced.weight.pull().equal(START)
    assert lt.optim.AdamW(replaced.parameters()).steps == 0


def test_what_does_not_fit_is_refused(lt, trained):
    with refused("TENSOR_EXISTS", "name", says="rules out"):
        lt.nn.Embedding(6, 4, name="words", if_exists="error")
    with refused("TENSOR_EXISTS", "name", says="float32[6, 5]"):
        lt.nn.Embedding(6, 5, name="words")
    with refused("TENSOR_EXISTS", "name", says="float16[6, 4]"):
        lt.nn.Embedding(6, 4, name="words", dtype=torch.float16)
    with refused("DEVICE_MISMATCH", "device", says="place"):
        lt.nn.Embedding(6, 4, name="words", device=SECOND)
    with refused("INVALID_OPTION", "if_exists"):
        lt.nn.Embedding(6, 4, if_exists="keep")


def test_two_live_modules_share_a_name_only_when_told(lt):
    first = lt.nn.Embedding(6, 4, name="words")
    with refused("TENSOR_EXISTS", "name", says="another module"):
        lt.nn.Embedding(6, 4, name="words")
    second = lt.nn.Embedding(6, 4, name="words", if_exists="resume")
    with pytest.raises(ValueError, match="Two parameters"):
        lt.optim.SGD([first.weight, second.weight])
    gc.collect()
    first.cycle = second.cycle = [first, second]
    del first, second
    assert not lt.nn.Embedding(6, 4, name="words").resumed


def test_a_stored_bias_is_not_left_out(client, lt):
    lt.nn.LinearCrossEntropyLoss(4, 6, bias=True, name="head")
    with refused("TENSOR_EXISTS", "name", says="bias=True"):
        lt.nn.LinearCrossEntropyLoss(4, 6, name="head")
    lt.nn.LinearCrossEntropyLoss(4, 6, name="head", if_exists="replace")
    assert [resident.name for resident in client.list()] == ["head.weight"]


def test_a_run_that_casts_its_model_resumes_by_the_same_code(client, lt):
    def build():
        return lt.nn.Embedding(6, 4, name="words").to(torch.bfloat16)

    train(lt, build())
    assert client.get("words.weight").dtype.name == "bfloat16"
    assert train(lt, build()).steps == 2
