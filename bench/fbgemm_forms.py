"""FBGEMM's tables, as TorchRec uses them. These functions run in its own environment."""

import itertools
from typing import Any

import torch

from workloads import Step, Tables, Tensors, inputs_in_turn


def _module(weights: list[torch.Tensor], optimizer: str = "adagrad", **options: float) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    place = tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU
    rules = {
        "adagrad": EmbOptimType.EXACT_ADAGRAD,
        "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    }
    module = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weight.shape, *place) for weight in weights], optimizer=rules[optimizer], **options
    )
    for own, given in zip(module.split_embedding_weights(), weights, strict=True):
        own.copy_(given)
    return module


def bags_step(tensors: Tensors) -> Step:
    module, upcoming = _module([tensors["weight"]]), inputs_in_turn(tensors)
    offsets = torch.cat([tensors["offsets"], torch.tensor([len(tensors["input"])])])

    @torch.no_grad()
    def step() -> Tensors:
        return {"output": module(next(upcoming), offsets)}

    return step


def tables_step(work: Tables) -> Step:
    """Its backward pass also updates the rows."""
    module = _module(work.weights(), work.optimizer, learning_rate=work.lr, eps=work.eps)
    for (sums,) in module.split_optimizer_states():
        sums.fill_(work.first_sum)
    upcoming = itertools.cycle(work.batches().flatten(1))
    offsets = torch.arange(work.count * work.bags + 1) * work.length
    upstream = work.upstream()
    results = {"weight": module.split_embedding_weights()[-1]}

    def step() -> Tensors:
        module(next(upcoming), offsets).backward(upstream)
        return results

    return step
