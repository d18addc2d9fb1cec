"""What the benchmark times. Both sides get the same tensors and options."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

Tensors = dict[str, torch.Tensor]
Step = Callable[[], Tensors]

# Tensors whose names start so take turns with "input", so that no call finds its rows in a cache.
LATER_INPUT = "later input "

# Without instructions for bfloat16, the peer is many times slower in it, and so gets a small head.
HAS_BFLOAT16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
BFLOAT16_HEAD = 512, 768, 50_257 if HAS_BFLOAT16 else 8192
AGAINST_BFLOAT16 = "against {}bfloat16, {:,} x {:,} x {:,}".format(
    "" if HAS_BFLOAT16 else "emulated ", *BFLOAT16_HEAD
)


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    make: Callable[[], Tensors]  # May include "grad_output".
    options: dict[str, object] = field(default_factory=dict)
    wrt: tuple[str, ...] = ()
    target: float | None = None  # The speed-up that lossd promises on the CPU.
    # All that the engine may use beyond the arguments and gradients. With it, PyTorch is not timed.
    spare_memory: int | None = None
    against_bfloat16: bool = False  # The peer gets its floats rounded.


@dataclass(frozen=True)
class Tables:
    """Training steps of `count` tables. Each side makes the same tensors from these."""

    count: int
    rows: int
    width: int
    bags: int
    length: int
    optimizer: str = "rowwise_adagrad"
    is_skewed: bool = False
    clips: bool = False
    lr: float = 0.01
    eps: float = 1e-10
    first_sum: float = 0.1

    def weights(self) -> list[torch.Tensor]:
        return list(torch.rand(self.count, self.rows, self.width, generator=_seeded()))

    def batches(self) -> torch.Tensor:
        """Each step has other rows than the last, so that none is found in a cache."""
        shape = 32, self.count, self.bags, self.length
        if not self.is_skewed:
            return torch.randint(self.rows, shape, generator=_seeded())
        # Row n comes up about 1 / (n + 1) times as often as the first.
        return (self.rows ** torch.rand(shape, generator=_seeded())).long() - 1

    def upstream(self) -> torch.Tensor:
        return torch.rand(self.bags, self.count * self.width, generator=_seeded()) - 0.5


def inputs_in_turn(tensors: Tensors) -> Iterator[torch.Tensor]:
    """Takes the later ones out of `tensors`."""
    later = [tensors.pop(name) for name in list(tensors) if name.startswith(LATER_INPUT)]
    return itertools.cycle([tensors["input"], *later])


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def labelled(*shape: int, dtype: torch.dtype = torch.float32) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randn(shape).to(dtype),
        "target": torch.randint(shape[1], shape[:1] + shape[2:]),
    }


def distributions(*shape: int) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randn(shape).log_softmax(1),
        "target": torch.randn(shape).softmax(1),
    }


def pairs(count: int) -> Callable[[], Tensors]:
    return lambda: {"input": torch.randn(count), "target": torch.rand(count)}


def head(rows: int, width: int, classes: int) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randn(rows, width),
        "linear_weight": torch.randn(classes, width) / width**0.5,
        "target": torch.randint(classes, (rows,)),
    }


def two_heads(rows: int, width: int, classes: int) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randn(rows, width),
        "linear_weight": torch.randn(classes, width) / width**0.5,
        "teacher_input": torch.randn(rows, width),
        "teacher_weight": torch.randn(classes, width) / width**0.5,
    }


def bags(count: int) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randint(1_000_000, (count * 20,)),
        **{f"{LATER_INPUT}{n}": torch.randint(1_000_000, (count * 20,)) for n in range(31)},
        "weight": torch.randn(1_000_000, 128),
        "offsets": torch.arange(count) * 20,
    }


def layer(rows: int, inputs: int, outputs: int, *, backward: bool = False) -> Callable[[], Tensors]:
    return lambda: {
        "input": torch.randn(rows, inputs),
        "weight": torch.randn(outputs, inputs) / inputs**0.5,
        "bias": torch.randn(outputs),
        **({"grad_output": torch.randn(rows, outputs)} if backward else {}),
    }


WORKLOADS = [
    Workload(
        "cross_entropy with gradient, 512 x 32,000",
        "cross_entropy",
        labelled(512, 32_000),
        wrt=("input",),
        target=3,
    ),
    Workload(
        "kl_div with gradient, 512 x 32,000",
        "kl_div",
        distributions(512, 32_000),
        {"reduction": "batchmean"},
        wrt=("input",),
        target=3,
    ),
    Workload(
        "embedding_bag on other ids each call, 1M x 128, 4,096 bags of 20",
        "embedding_bag",
        bags(4096),
        {"mode": "sum"},
        target=1.1,
    ),
    Workload("linear, 512 x 768 x 3,072", "linear", layer(512, 768, 3072), target=0.9),
    Workload(
        "linear with gradients, 512 x 768 x 3,072",
        "linear",
        layer(512, 768, 3072, backward=True),
        wrt=("input", "weight", "bias"),
        target=0.9,
    ),
    Workload("linear, 512 x 768 x 50,257", "linear", layer(512, 768, 50_257), target=0.9),
    Workload(
        "linear_cross_entropy with both gradients, 512 x 768 x 50,257",
        "linear_cross_entropy",
        head(512, 768, 50_257),
        wrt=("input", "linear_weight"),
        target=1.1,
    ),
    *(
        Workload(f"{op} with gradient, 16M", op, pairs(1 << 24), wrt=("input",), target=3)
        for op in ("binary_cross_entropy_with_logits", "mse_loss", "l1_loss", "huber_loss")
    ),
    Workload(
        "linear_cross_entropy with both gradients, 512 x 128 x 2M, inside the cap",
        "linear_cross_entropy",
        head(512, 128, 2_000_000),
        wrt=("input", "linear_weight"),
        spare_memory=257 << 20,
    ),
    Workload(
        f"linear_cross_entropy with both gradients, {AGAINST_BFLOAT16}",
        "linear_cross_entropy",
        head(*BFLOAT16_HEAD),
        wrt=("input", "linear_weight"),
        against_bfloat16=True,
    ),
    Workload(
        "linear_kl_div with both gradients, 512 x 768 x 50,257",
        "linear_kl_div",
        two_heads(512, 768, 50_257),
        wrt=("input", "linear_weight"),
    ),
    Workload("linear, 8 x 768 x 50,257", "linear", layer(8, 768, 50_257)),
    Workload(
        "cross_entropy with gradient and smoothing, 512 x 32,000",
        "cross_entropy",
        labelled(512, 32_000),
        {"label_smoothing": 0.1},
        wrt=("input",),
    ),
    Workload(
        "cross_entropy with gradient, bfloat16, 512 x 32,000",
        "cross_entropy",
        labelled(512, 32_000, dtype=torch.bfloat16),
        wrt=("input",),
    ),
    Workload(
        "cross_entropy with gradient, 65,536 x 10",
        "cross_entropy",
        labelled(65_536, 10),
        wrt=("input",),
        target=3,
    ),
    Workload(
        "cross_entropy with gradient, 8 x 21 x 256 x 256",
        "cross_entropy",
        labelled(8, 21, 256, 256),
        wrt=("input",),
        target=3,
    ),
]
