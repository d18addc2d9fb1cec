"""Stock training loops give PyTorch's weights. What cannot work raises."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import lossd.torch
from harness import refused
from twins import assert_near, twin


class Model(torch.nn.Module):
    def __init__(self, name=None):
        super().__init__()
        self.bag = lossd.torch.nn.EmbeddingBag(20, 6, mode="mean", name=name and f"{name}.bag")
        self.local = torch.nn.Linear(6, 6)
        self.remote = lossd.torch.nn.Linear(6, 5, name=name and f"{name}.remote")
        self.head = lossd.torch.nn.LinearCrossEntropyLoss(
            5, 7, bias=True, name=name and f"{name}.head"
        )

    def forward(self, bags, labels):
        hidden = self.local(self.bag(bags)).float().tanh()
        with torch.autocast("cpu", enabled=False):  # It never casts a remote call's arguments.
            return self.head(self.remote(hidden), labels)


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randint(n, s, generator=generator) for n, s in [(20, (8, 3)), (7, (8,))])


def adagrad(optim, parameters):
    return optim.Adagrad(parameters, lr=0.3, initial_accumulator_value=0.1)


def plain(model, optimizer, steps=range(4)):
    for step in steps:
        optimizer.zero_grad()
        model(*batch(step)).backward()
        optimizer.step()


def scheduled(model, optimizer):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.3)
    for step in range(4):
        plain(model, optimizer, [step])
        schedule.step()


def accumulated_and_clipped(model, optimizer):
    norms = []
    for step in range(3):
        for micro in range(3):
            (model(*batch(3 * step + micro)) / 3).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
        model.zero_grad(set_to_none=step == 0)
    assert min(norms) > 0.05
    return norms


def scaled_under_autocast(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1000, growth_interval=2)
    for step in range(5):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch(step))
        scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
    return [scaler.get_scale()]


def with_closure_and_evaluation(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(*batch(0))
        with torch.no_grad():
            assert not model(*batch(1)).requires_grad
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(3)]


def with_gradients_that_must_not_count(model, optimizer):
    model(*batch(9)).backward()
    optimizer.zero_grad()
    loss = model(*batch(0))
    asked = torch.autograd.grad(loss, model.local.weight, retain_graph=True)
    loss.backward(inputs=[model.remote.weight], retain_graph=True)
    loss.backward()
    model.head.linear.bias.grad = None
    model.remote.bias.grad /= 4
    optimizer.step()
    return asked


def with_a_kept_gradient(model, optimizer):
    model(*batch(0)).backward()
    kept = model.remote.weight.grad
    model(*batch(1)).backward()
    kept.mul_(0.5)
    optimizer.step()


def with_activation_checkpoints(model, optimizer):
    for step in range(2):
        optimizer.zero_grad()
        bags, labels = batch(step)
        hidden = checkpoint(model.remote, model.bag(bags), use_reentrant=step == 0)
        model.head(hidden, labels).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def clipped_after_each_pass(model, optimizer):
    for step in range(2):
        for micro in range(3):
            model(*batch(3 * step + micro)).backward()
            clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()


def clipped_in_other_ways(model, optimizer):
    norms = []
    for step, norm_type in enumerate([1, "inf", 2]):
        optimizer.zero_grad(set_to_none=step != 1)
        model(*batch(step)).backward()
        clip_grad_value_(model.parameters(), 0.05)
        model(*batch(5)).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.03, norm_type))
        optimizer.step()
    return norms


def with_norms_read_after_the_step(model, optimizer):
    plain(model, optimizer)
    return [parameter.grad.norm() for parameter in model.parameters()]


def with_a_pass_that_is_thrown_away_after_the_step(model, optimizer):
    for step in range(3):
        plain(model, optimizer, [step])
        model(*batch(9)).backward()


def with_gradients_set_by_hand(model, optimizer):
    model(*batch(0)).backward()
    saved, model.bag.weight.grad = model.bag.weight.grad, None
    model.bag.weight.grad = saved
    model.bag.weight.grad[3:5] = 0
    model.remote.weight.grad = model.remote.weight.grad.sign()
    model.remote.bias.grad = torch.ones(5)
    model(*batch(1)).backward()
    optimizer.step()


def with_a_penalty_on_the_weights(model, optimizer):
    for step in range(3):
        optimizer.zero_grad()
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        rows = model.bag.weight[2].sum() + model.bag.weight[[1, 1, 5]].sin().sum()
        (model(*batch(step)) + penalty / 10 + rows).backward()
        optimizer.step()


def with_a_step_by_hand(model, _):
    for step in range(3):
        model.zero_grad()
        model(*batch(step)).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad


def with_a_lookup_from_before_the_step(model, optimizer):
    early = model.bag(batch(7)[0])
    plain(model, optimizer, [0])
    optimizer.zero_grad()
    early.square().sum().backward()
    optimizer.step()


def compiled(model, optimizer):
    torch.compiler.reset()
    plain(torch.compile(model, backend="aot_eager"), optimizer)


@pytest.mark.parametrize(
    "loop",
    [
        plain,
        scheduled,
        accumulated_and_clipped,
        scaled_under_autocast,
        with_closure_and_evaluation,
        with_gradients_that_must_not_count,
        with_a_kept_gradient,
        with_activation_checkpoints,
        clipped_after_each_pass,
        clipped_in_other_ways,
        with_norms_read_after_the_step,
        with_a_pass_that_is_thrown_away_after_the_step,
        with_gradients_set_by_hand,
        with_a_penalty_on_the_weights,
        with_a_step_by_hand,
        with_a_lookup_from_before_the_step,
        compiled,
    ],
)
def test_a_stock_loop_gives_pytorchs_weights(lt, loop):
    torch.manual_seed(0)
    ours, theirs = twin(Model)
    got = loop(ours, adagrad(lt.optim, ours.parameters()))
    expected = loop(theirs, adagrad(torch.optim, theirs.parameters()))
    assert_near(got or [], expected or [])
    assert_near(ours.state_dict(), theirs.state_dict())


@pytest.mark.once
def test_a_compiled_function_may_use_a_remote_weight_itself(lt):
    table = lt.nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False)
    optimizer = lt.optim.SGD(table.parameters(), lr=1)
    torch.compile(lambda x: lt.functional.linear(2 * x, table.weight).sum())(
        torch.ones(2)
    ).backward()
    optimizer.step()
    assert (table.weight.pull() == -1).all()


def test_groups_several_optimizers_and_late_unfreezing(lt):
    torch.manual_seed(0)
    models = twin(Model)
    for model, optim in zip(models, [lt.optim, torch.optim], strict=True):
        model.bag.requires_grad_(False)
        named = [(n, p) for n, p in model.named_parameters() if "remote" not in n]
        first = optim.SGD([(n, p) for n, p in named if p.dim() > 1], lr=0.2, maximize=True)
        second = optim.SGD([model.remote.weight], lr=0.1, momentum=0.5, weight_decay=0.1)
        first.add_param_group({"params": [(n, p) for n, p in named if p.dim() == 1], "lr": 0.05})
        second.add_param_group({"params": [model.remote.bias], "weight_decay": 0})
        for step in range(4):
            model.bag.requires_grad_(step >= 2)
            model(*batch(step)).backward()
            clip_grad_norm_(model.parameters(), 0.2)
            first.step()
            second.step()
            model.zero_grad()
    assert_near(*(model.state_dict() for model in models))


def test_state_dicts_resume_a_run_bit_for_bit_in_other_residents(lt):
    model = Model()
    optimizer = lt.optim.AdamW(model.parameters(), lr=0.1)
    plain(model, optimizer, range(2))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    plain(model, optimizer, range(2, 4))

    resumed = Model()
    resumed.bag.requires_grad_(False)  # Its state must wait for it.
    resumed = resumed, lt.optim.AdamW(resumed.parameters())
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    resumed[0].bag.requires_grad_(True)
    plain(*resumed, range(2, 4))
    torch.testing.assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_state_dict_by_reference_loads_only_onto_its_own_values(lt):
    model = Model("model")
    optimizer = adagrad(lt.optim, model.parameters())
    plain(model, optimizer)
    with lt.state_by_reference():
        saved = model.state_dict(), optimizer.state_dict()
        with pytest.raises(RuntimeError, match="has no name"):
            Model().state_dict()
    assert [key for key, value in saved[0].items() if torch.is_tensor(value)] == [
        "local.weight",
        "local.bias",
    ]
    for part, state in zip((model, optimizer), saved, strict=True):
        part.load_state_dict(state)
    plain(model, optimizer, [5])
    for part, state in zip((model, optimizer), saved, strict=True):
        with refused("STATE_LOST", "model.bag.weight", says="checkpoints.restore"):
            part.load_state_dict(state)


@pytest.mark.parametrize("change", ["cleared", "set by hand", "frozen"])
def test_a_state_dict_by_reference_has_the_state_that_the_optimizer_shows(lt, change):
    torch.manual_seed(0)
    models = twin(lambda: Model("model"))
    for model, optim in zip(models, [lt.optim, torch.optim], strict=True):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        plain(model, optimizer, range(2))
        if change == "cleared":
            optimizer.state.clear()
        if change == "set by hand":
            optimizer.state[model.bag.weight]["momentum_buffer"] = torch.ones(20, 6)
        model.bag.requires_grad_(change != "frozen")
        with lt.state_by_reference():
            saved = copy.deepcopy(optimizer.state_dict())
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.load_state_dict(saved)
        plain(model.requires_grad_(True), optimizer, range(2, 4))
    assert_near(*(model.state_dict() for model in models))


def test_an_optimizer_that_lists_a_weight_twice_says_so(lt):
    table = lt.nn.Embedding(3, 2)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = lt.optim.SGD([table.weight, table.weight])
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="List each parameter once"):
        optimizer.step()


def test_a_gradient_says_which_of_its_elements_are_not_finite(lt):
    table = lt.nn.Embedding(3, 2)
    optimizer = lt.optim.SGD(table.parameters())
    table(torch.tensor([1])).backward(torch.tensor([[1, torch.nan]]))
    assert table.weight.grad.isnan().nonzero().tolist() == [[1, 1]]
    optimizer.zero_grad()


def test_a_step_between_forward_and_backward_is_refused(lt):
    head = lt.nn.LinearCrossEntropyLoss(3, 4, bias=False)
    optimizer = lt.optim.SGD(head.parameters())
    early, late = (head(torch.ones(1, 3), torch.tensor([0])) for _ in range(2))
    early.backward()
    optimizer.step()
    optimizer.zero_grad()
    with refused("STALE_VERSION", "linear_weight"):
        late.backward()


def test_backward_names_a_rank_that_never_comes_unless_it_need_not_wait(lt):
    model = Model("model")
    optimizer = lt.optim.SGD(model.parameters(), rank=0, ranks=2, timeout=0.1)
    with optimizer.no_sync():
        model(*batch(0)).backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        clip_grad_norm_(model.parameters(), 1)
    with refused("RANK_MISSING", "rank", says="rank 1 (which never joined)"):
        model(*batch(1)).backward()
    with pytest.raises(ValueError, match="name="):
        lt.optim.SGD(Model().parameters(), rank=0, ranks=2)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("SGD", r"Use lossd\.torch\.optim\.SGD,"),
        ("Adam", r"Use lossd\.torch\.optim\.Adam,"),
        ("Adagrad", r"Use lossd\.torch\.optim\.Adagrad,"),
        ("RMSprop", "Keep it for the local ones"),
    ],
)
def test_a_stock_optimizer_says_which_to_use(lt, name, says):
    model = Model()
    with pytest.raises(RuntimeError, match=says):
        plain(model, getattr(torch.optim, name)(model.parameters()))


def twice_without_zero_grad(model, optimizer):
    optimizer.step()
    model(*batch(1)).backward()
    optimizer.step()


def stashed(model, optimizer):
    saved, model.bag.weight.grad = model.bag.weight.grad, None
    model(*batch(1)).backward()
    model.bag.weight.grad = saved
    optimizer.step()


def clipped_with(number):
    def action(model, optimizer):
        model.bag(batch(1)[0]).backward(torch.full((8, 6), number))
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    return action


@pytest.mark.parametrize(
    ("action", "says"),
    [
        (lambda model, _: model.bag.weight.register_hook(print), "between backward"),
        (lambda model, _: model.bag.weight.add_(1), "no_grad|leaf Variable"),
        (lambda model, _: model.double(), "Use float32"),
        (lambda model, _: torch.autograd.grad(model(*batch(0)), model.bag.weight), "backward"),
        (twice_without_zero_grad, "zero_grad"),
        (stashed, "clone"),
        (clipped_with(torch.nan), "skip this step"),
        (clipped_with(torch.inf), "skip this step"),
    ],
)
def test_what_cannot_work_says_what_to_do_and_training_goes_on(lt, action, says):
    model = Model()
    optimizer = lt.optim.SGD(model.parameters())
    model(*batch(0)).backward()
    with pytest.raises(RuntimeError, match=says):
        action(model, optimizer)
    plain(model, optimizer)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_gradient_from_before_the_optimizer_counts(lt):
    torch.manual_seed(0)
    models = twin(Model)
    for model, optim in zip(models, [lt.optim, torch.optim], strict=True):
        model(*batch(0)).backward()
        optimizer = adagrad(optim, model.parameters())
        model(*batch(1)).backward()
        optimizer.step()
    assert_near(*(model.state_dict() for model in models))


def test_a_large_one_is_not_kept_and_a_step_that_needs_it_says_so(lt):
    table = lt.nn.Embedding(70_000, 64)
    table(torch.tensor([1])).sum().backward()
    optimizer = lt.optim.SGD(table.parameters())
    with pytest.raises(RuntimeError, match="before any optimizer"):
        optimizer.step()
    optimizer.zero_grad()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert optimizer.steps == 1


def test_a_state_dict_carries_the_count_of_steps(lt):
    model = Model("model")
    for name in ("SGD", "AdamW"):
        optimizer = getattr(lt.optim, name)(model.parameters())
        plain(model, optimizer, range(3))
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        plain(model, optimizer, range(2))
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert optimizer.steps == 3
    plain(model, optimizer, range(1))
    del model, optimizer
    assert lt.optim.AdamW(Model("model").parameters()).steps == 4


@pytest.mark.parametrize("fault", ["shape", "key"])
def test_a_state_dict_that_is_refused_changes_nothing(lt, fault):
    torch.manual_seed(0)
    models = twin(Model)
    ours, theirs = (
        o.AdamW(m.parameters(), eps=0.01)
        for o, m in zip([lt.optim, torch.optim], models, strict=True)
    )
    plain(models[0], ours, [0])
    saved = copy.deepcopy(ours.state_dict())
    plain(models[0], ours, [1])
    saved["param_groups"][0]["lr"] = 5
    last = saved["state"][max(saved["state"])]
    last.update(exp_avg=torch.zeros(3)) if fault == "shape" else last.pop("exp_avg")
    with pytest.raises((RuntimeError, lossd.Error), match="exp_avg"):
        ours.load_state_dict(saved)
    plain(models[0], ours, [2])
    plain(models[1], theirs, range(3))
    assert_near(*(model.state_dict() for model in models))
    assert ours.steps == 3


def test_models_in_threads_do_not_disturb_each_other(lt):
    def train(_):
        layer = lt.nn.Linear(2, 2)
        optimizer = lt.optim.SGD(layer.parameters())
        for _ in range(50):
            optimizer.zero_grad()
            layer(torch.ones(2)).sum().backward()
            assert clip_grad_norm_(layer.parameters(), 1) == pytest.approx(6**0.5)
            optimizer.step()
        return optimizer.steps

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(train, range(4))) == [50] * 4
