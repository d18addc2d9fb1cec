"""The training examples learn, and take the steps that plain PyTorch would."""

import re

import pytest
import torch

import distillation
import language_model
import recommender
import reid
from harness import ROOT, run_python
from twins import assert_near, twin

pytestmark = pytest.mark.once

OPTIMIZERS = {"SGD": {"lr": 0.5}, "Adagrad": {"lr": 0.5, "initial_accumulator_value": 0.1}}


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]


def train(model, optimizer, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(model(*batch))
        losses[-1].backward()
        optimizer.step()
    return losses


def hold_to_pytorch(lt, build, batches, name, lr=0.5):
    torch.manual_seed(0)
    ours, theirs = twin(build)
    start = ours.head.linear.weight.pull()
    assert_near(
        *(
            train(
                model,
                getattr(optim, name)(model.parameters(), **OPTIMIZERS[name] | {"lr": lr}),
                batches,
            )
            for model, optim in [(ours, lt.optim), (theirs, torch.optim)]
        )
    )
    assert_near(ours.state_dict(), theirs.state_dict())
    assert (ours.head.linear.weight.pull() - start).abs().max() > 0.01


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reid_follows_pytorch(lt, name):
    (images, labels), _ = reid.split_digits()
    batches = list(reid.batches(images, labels, 5))
    hold_to_pytorch(lt, reid.ReID, batches, name, lr=0.05)  # Its own: the head's scale is 16.


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_tied_language_model_follows_pytorch(lt, name):
    hold_to_pytorch(lt, language_model.LanguageModel, list(language_model.batches(5)), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_recommenders_two_processes_follow_pytorch(lt, server, tmp_path, name):
    flags = ["--steps=5", f"--optimizer={name.lower()}", f"--save={tmp_path}/weights"]
    printed = run_python(ROOT / "examples/recommender.py", server.address, *flags)

    torch.manual_seed(0)
    _, model = twin(recommender.Recommender)
    optimizer = getattr(torch.optim, name)(model.parameters(), **OPTIMIZERS[name])
    expected = []
    for step in range(5):
        optimizer.zero_grad()
        losses = [
            torch.nn.functional.binary_cross_entropy_with_logits(model(*features), clicks)
            for *features, clicks in (recommender.batch(step, rank) for rank in range(2))
        ]
        (sum(losses) / 2).backward()
        optimizer.step()
        expected.append(losses[0])
    assert_near(losses_in(printed), expected)
    assert_near(torch.load(tmp_path / "weights"), model.state_dict())


def test_reid_learns_the_digits(server):
    printed = run_python(ROOT / "examples/reid.py", server.address)
    accuracy, first, of_five = map(float, re.findall(r"([\d.]+)%", printed))
    assert min(accuracy, first) > 90
    assert of_five >= first


def test_distillation_starts_at_pytorchs_reverse_kl_and_lowers_it(server):
    losses = losses_in(run_python(ROOT / "examples/distillation.py", server.address))
    with torch.no_grad():
        student, teacher = (
            distillation.load(name)(distillation.pages()).logits.double().log_softmax(-1)
            for name in (distillation.STUDENT, distillation.TEACHER)
        )
    expected = (student.exp() * (student - teacher)).sum(-1).mean().item()
    assert losses[0] == pytest.approx(expected, abs=2e-4)
    assert losses[-1] < 0.7 * losses[0]


def test_a_step_of_grpo_raises_its_objective(server):
    printed = run_python(ROOT / "examples/grpo.py", server.address)
    before, after = map(float, re.findall(r"-?\d\.\d+", printed))
    assert after > before + 0.02


@pytest.mark.parametrize("example", ["language_model", "recommender"])
def test_an_example_halves_its_loss(server, example):
    losses = losses_in(run_python(ROOT / f"examples/{example}.py", server.address))
    assert losses[-1] < losses[0] / 2
