"""Random programs train the model that PyTorch would, or raise and name a way that works."""

import os
import random

import pytest
import torch

from programs import Run, draw_program

pytestmark = pytest.mark.once

PROGRAMS = int(os.environ.get("LOSSD_TEST_PROGRAMS", "100"))


def raises_on_the_way(seed):
    ours, theirs, has_raised = Run(True, seed), Run(False, seed), False
    done = []
    for action, own_seed in draw_program(seed):
        done.append(action.__name__)
        try:
            action(ours, random.Random(own_seed))
        except RuntimeError as error:
            if "Call zero_grad()" not in str(error):
                raise AssertionError(f"program {seed}: {done}") from error
            has_raised = True
            ours.zero_grad()
            theirs.zero_grad()
            action(ours, random.Random(own_seed))
        action(theirs, random.Random(own_seed))
        got, expected = ours.model.state_dict(), theirs.model.state_dict()
        torch.testing.assert_close(
            got, expected, rtol=0, atol=2e-5, msg=lambda m: f"program {seed}: {done}\n{m}"
        )
        for key, tensor in expected.items():  # Or a cast might round the two apart.
            tensor.copy_(got[key])
    return has_raised


def test_random_programs_agree_with_pytorch_and_few_raise(lt):
    share = sum(map(raises_on_the_way, range(PROGRAMS))) / PROGRAMS
    print(f"{share:.1%} of {PROGRAMS} programs raised")
    assert share < 0.05
