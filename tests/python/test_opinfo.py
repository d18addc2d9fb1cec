"""PyTorch's own samples for every op that both have, through lossd.torch, against float64."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

import lossd.torch
from harness import ROOT

SHARED = [name for name in lossd.torch.functional.__all__ if hasattr(F, name)]
INFOS = {
    info.name.removeprefix("nn.functional."): info
    for info in op_db
    if info.name.startswith("nn.functional.") and "chunked" not in info.variant_test_name
}

pytestmark = pytest.mark.filterwarnings("ignore:(reduction. 'mean' divides|size_average)")


def samples(name, requires_grad):
    torch.manual_seed(0)
    return list(INFOS[name].sample_inputs("cpu", torch.float32, requires_grad=requires_grad))


def evaluate(function, name, sample, dtype):
    """The output, and its leaves' gradients for a seeded grad_output."""
    leaves = []

    def convert(value):
        if not torch.is_tensor(value) or not value.is_floating_point():
            return value
        copy = value.detach().to(dtype).clone().requires_grad_(value.requires_grad)
        leaves.extend([copy] if copy.requires_grad else [])
        return copy

    words = [convert(value) for value in (sample.input, *sample.args)]
    if name.startswith("embedding"):  # These samples have the table first.
        words[:2] = reversed(words[:2])
    output = function(*words, **{key: convert(value) for key, value in sample.kwargs.items()})
    assert output.requires_grad == bool(leaves)
    if not leaves:
        return [output]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [output, *(grad.to_dense() for grad in torch.autograd.grad(output, leaves, upstream))]


def refusal_of(sample):
    """The reason and the argument; or None."""
    if sample.kwargs.get("max_norm") is not None:
        return "INVALID_OPTION", "max_norm"
    return None


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", SHARED)
def test_samples(lt, name, requires_grad):
    function = getattr(lt.functional, name)
    for sample in samples(name, requires_grad):
        if refusal := refusal_of(sample):
            with pytest.raises(lossd.Error) as caught:
                evaluate(function, name, sample, torch.float32)
            assert refusal in [(v.reason, v.arguments[0]) for v in caught.value.violations]
            continue
        expected = evaluate(getattr(F, name), name, sample, torch.float64)
        actual = evaluate(function, name, sample, torch.float32)
        # PyTorch's own tolerances for float32.
        torch.testing.assert_close(
            [t.double() for t in actual],
            expected,
            rtol=1.3e-6,
            atol=1e-5,
            msg=lambda m, s=sample: f"{m}\n{s}",
        )


def test_the_manual_gives_the_counts():
    counts = collections.Counter(
        (refusal_of(sample) or [None])[-1] for name in SHARED for sample in samples(name, False)
    )
    manual = " ".join((ROOT / "docs/ops.md").read_text().split())
    assert f"{counts.total()} samples for these {len(SHARED)} ops" in manual
    assert f"{counts['max_norm']} with `max_norm`" in manual
