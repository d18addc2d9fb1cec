"""docs/precision.md in NumPy, with its sums in float64, which holds them all."""

import numpy as np

F32 = np.float32
SEGMENT = 4096


def rounded(lines, dithers):
    """Integers, and the step of each line."""
    is_finite = np.isfinite(lines).all(1, keepdims=True)
    lines = np.where(is_finite, lines, F32(0))
    _, exponent = np.frexp(np.abs(lines).max(1, keepdims=True, initial=2.0**-100))
    lines = np.ldexp(lines, 9 - exponent)
    squares = np.square(np.ceil(np.abs(lines)).astype(np.int64)).sum(1, keepdims=True)
    gain = F32(4000) / np.sqrt(np.maximum(squares, 1).astype(F32))
    if dithers:
        counters = (squares + np.arange(lines.shape[1])) * 0x9E3779B9 % 2**32
        integers = np.floor(lines * gain + (counters // 512 / 2**23).astype(F32))
    else:
        integers = np.rint(lines * gain)
    steps = np.where(is_finite, np.ldexp(F32(1), exponent - 9) / gain, F32(np.nan))
    return integers.astype(np.float16).astype(F32), steps


def slices_of(lines, precision, is_gradient):
    integers, steps = first = rounded(lines, is_gradient and precision == "medium")
    return [first] if precision == "medium" else [first, rounded(lines - integers * steps, False)]


def segment_product(left, right, precision, is_gradient=False):
    """Of [rows, depth] and [columns, depth]."""

    def scaled(a, b):
        sums = a[0].astype(np.float64) @ b[0].T.astype(np.float64)
        assert (np.abs(sums) < 2**24).all()
        return sums.astype(F32) * a[1] * b[1].T

    a, b = slices_of(left, precision, is_gradient), slices_of(right, precision, False)
    small = scaled(a[0], b[1]) + scaled(a[1], b[0]) if precision == "high" else F32(-0.0)
    return F32(0) + (scaled(a[0], b[0]) + small)


def segments(count):
    return [slice(first, first + SEGMENT) for first in range(0, max(count, 1), SEGMENT)]


def in_order(parts):
    return sum(parts[1:], parts[0])


def in_pairs(parts):
    while len(parts) > 1:
        parts = [in_order(parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]


def forward(input, weight, precision):
    depth = segments(input.shape[1])
    return in_order([segment_product(input[:, k], weight[:, k], precision) for k in depth])


def gradient_parts(upstream, other, precision, outliers):
    """Of upstream @ other, for each segment. `outliers` marks what stays out of the rounding."""
    parts = []
    for k in segments(len(other)):
        kept, taken = upstream[:, k], outliers[:, k]
        part = segment_product(np.where(taken, F32(0), kept), other[k].T, precision, True)
        for row, column in np.argwhere(taken):
            part[row] += kept[row, column] * other[k][column]
        parts.append(part)
    return parts


def gradients(upstream, input, weight, precision, target=None):
    """Of the input and the weight."""
    outliers = np.zeros(upstream.shape, bool)
    if target is not None:
        outliers = target[:, None] == np.arange(len(weight))
    return (
        in_pairs(gradient_parts(upstream, weight, precision, outliers)),
        in_order(gradient_parts(upstream.T, input, precision, outliers.T)),
    )
