"""A few tokens through a model, to see that offloading it changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lossd.torch._private import writes_to
from lossd.torch._state import set_pull_limit
from lossd.transformers._logits import LazyLogits

# Of the largest value. Float32's leaves room for a GPU's TF32.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TOKENS = 8


def probe(model: Any) -> dict[str, Any]:
    """Its loss and logits. The model and the random state stay as they were."""
    table, classes = model.get_input_embeddings().weight, len(model.get_output_embeddings().weight)
    generator = torch.Generator().manual_seed(0)
    # The highest ids are often special, and stand for an image or a sound.
    ordinary = min(len(table), classes) // 2 + 1
    ids = torch.randint(ordinary, (2, _TOKENS), generator=generator, device="cpu").to(table.device)
    labels = ids.flip(1)
    labels[0, 2] = -100
    limit = set_pull_limit(0)
    try:
        with _unchanged(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = model.eval()(input_ids=ids, labels=labels, return_dict=True)
            is_fused = isinstance(output.logits, LazyLogits) and not output.logits._step.is_made
            return {"loss": output.loss, "logits": output.logits + 0, "is_fused": is_fused}
    finally:
        set_pull_limit(limit)


@contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Puts the modules' attributes back, since a short input makes BigBird swap its attention."""
    modes = {module: module.training for module in model.modules()}
    attributes = [vars(module) for module in modes]
    attributes += [each for own in attributes for each in own.values() if isinstance(each, dict)]
    before = [dict(each) for each in attributes]
    writes = {p: writes_to(p) for p in model.parameters() if not p.is_inference()}
    try:
        yield
    finally:
        # RWKV rescales its weights for evaluation, and an attribute must go on saying so.
        if all(writes_to(p) == count for p, count in writes.items()):
            for own, earlier in zip(attributes, before, strict=True):
                own.clear()
                own.update(earlier)
        for module, mode in modes.items():
            module.training = mode


def compare(found: dict[str, Any], expected: dict[str, Any], dtype: torch.dtype) -> None:
    """Raises ValueError if two probes differ."""
    for name in ("logits", "loss"):
        ours, theirs = found[name].float(), expected[name].float()
        scale = max(
            expected["logits"].nan_to_num(0, 0, 0).abs().max().item(), 1.0 * (name == "loss")
        )
        is_alike = ours.shape == theirs.shape
        if not (is_alike and ours.allclose(theirs, 0, _TOLERANCES[dtype] * scale)):
            gap = (ours - theirs).abs().max().item() if is_alike else float("inf")
            raise ValueError(f"its {name} would differ by {gap:.3g}")
