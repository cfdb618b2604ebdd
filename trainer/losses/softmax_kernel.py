"""`softmax.plain_softmax` as one Triton kernel. Importing this module imports Triton.

Only the vocabulary's size, the logits' types and whether there is a teacher select a binary. All
else is an argument at run time, so no microbatch can cause a compilation.
"""

# Triton reads the kernels' annotations itself, and their arguments have no Python types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from collections.abc import Collection, Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from .softmax import READINGS, Chunk, Logits

# For each row of logits, the kernel writes all readings and reads their gradients, in this order.
_WIDTH = tl.constexpr(len(READINGS))
# Stands for a logit of -inf. Its exponential is 0 too, but its product with 0 is not NaN.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def _load(row, columns, scale, cap, VOCABULARY: tl.constexpr):
    """Some raw logits, their values after scale and cap, and the slope from one to the other."""
    raw = tl.load(row + columns, mask=columns < VOCABULARY, other=0.0).to(tl.float32)
    values = raw * scale
    slope = tl.zeros_like(raw) + scale
    if cap > 0:
        tanh = 2 * tl.sigmoid(values * (2 / cap)) - 1
        values = cap * tanh
        slope = scale * (1 - tanh * tanh)
    return raw, tl.where((values < _FLOOR) | (columns >= VOCABULARY), _FLOOR, values), slope


@triton.jit
def _log_mixture(log_p, log_t, log_own_share, log_teacher_share):
    own, other = log_p + log_own_share, log_t + log_teacher_share
    return tl.maximum(own, other) + tl.log(1 + tl.exp(-tl.abs(own - other)))


@triton.jit(do_not_specialize=["labels", "with_gradient"])
def _softmax(
    logits,
    labels,
    readings,
    upstream,
    with_gradient,
    scale,
    cap,
    teacher,
    teacher_scale,
    teacher_cap,
    beta,
    log_own_share,
    log_teacher_share,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each row. A cap of 0 is none, and `teacher` may be None."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    readings += row * _WIDTH
    upstream += row * _WIDTH
    label = tl.load(labels + row).to(tl.int32)
    label_raw, label_value, _ = _load(logits, label, scale, cap, VOCABULARY)

    # The first pass is an online softmax. `peak` is the running maximum, and the sums of
    # e = exp(logit - peak) are rescaled whenever it rises.
    peak = tl.full((), _FLOOR, tl.float32)
    total = tl.zeros((), tl.float32)  # of e
    weighted = tl.zeros((), tl.float32)  # of e * (logit - peak)
    squares = tl.zeros((), tl.float32)  # of e * e
    summed = tl.zeros((), tl.float32)  # of the logits
    rivals = tl.zeros((), tl.int32)  # tokens that argmax would take before the label
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        raw, values, _slope = _load(logits, columns, scale, cap, VOCABULARY)
        higher = tl.maximum(peak, tl.max(values))
        decay, e = tl.exp(peak - higher), tl.exp(values - higher)
        weighted = decay * weighted + decay * (peak - higher) * total
        weighted += tl.sum(e * (values - higher))
        total = decay * total + tl.sum(e)
        squares = decay * decay * squares + tl.sum(e * e)
        summed += tl.sum(tl.where(inside, values, 0.0))
        ahead = (raw > label_raw) | ((raw == label_raw) & (columns < label))
        rivals += tl.sum((ahead & inside).to(tl.int32))
        peak = higher
    log_total = tl.log(total)
    entropy = log_total - weighted / total
    sum_sq_probs = squares / (total * total)

    # With m the mixture of this model's p and the teacher's t, the divergence is a weighted sum
    # of KL(t, m) and KL(p, m). At a beta of 0, m is p, and at 1 it is t.
    divergence = 0.0
    if teacher is not None:
        teacher += row * VOCABULARY
        teacher_peak = tl.full((), _FLOOR, tl.float32)
        teacher_total = tl.zeros((), tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            t_logits = _load(teacher, columns, teacher_scale, teacher_cap, VOCABULARY)[1]
            higher = tl.maximum(teacher_peak, tl.max(t_logits))
            teacher_total *= tl.exp(teacher_peak - higher)
            teacher_total += tl.sum(tl.exp(t_logits - higher))
            teacher_peak = higher
        teacher_log_total = tl.log(teacher_total)
        own_kl = tl.zeros((), tl.float32)
        teacher_kl = tl.zeros((), tl.float32)
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            log_p = _load(logits, columns, scale, cap, VOCABULARY)[1] - peak - log_total
            t_logits = _load(teacher, columns, teacher_scale, teacher_cap, VOCABULARY)[1]
            log_t = t_logits - teacher_peak - teacher_log_total
            log_m = _log_mixture(log_p, log_t, log_own_share, log_teacher_share)
            own_kl += tl.sum(tl.exp(log_p) * (log_p - log_m))
            teacher_kl += tl.sum(tl.exp(log_t) * (log_t - log_m))
        own_weight = tl.where(beta == 0, 0.0, tl.where(beta == 1, 1.0, 1 - beta))
        divergence = own_weight * own_kl + (1 - own_weight) * teacher_kl

    tl.store(readings + 0, label_value - peak - log_total)
    tl.store(readings + 1, peak + log_total)
    tl.store(readings + 2, entropy)
    tl.store(readings + 3, summed / VOCABULARY)
    tl.store(readings + 4, tl.log(sum_sq_probs))
    tl.store(readings + 5, divergence)
    tl.store(readings + 6, (rivals == 0).to(tl.float32))

    if with_gradient:
        d_log_prob, d_log_sum_exp = tl.load(upstream + 0), tl.load(upstream + 1)
        d_entropy, d_mean = tl.load(upstream + 2), tl.load(upstream + 3)
        d_squares, d_divergence = tl.load(upstream + 4), tl.load(upstream + 5)
        tl.debug_barrier()  # every thread has read the row before any overwrites it
        for start in range(0, VOCABULARY, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            _raw, values, slope = _load(logits, columns, scale, cap, VOCABULARY)
            log_p = values - peak - log_total
            p = tl.exp(log_p)
            gradient = d_log_prob * (tl.where(columns == label, 1.0, 0.0) - p)
            gradient += d_log_sum_exp * p + d_mean / VOCABULARY
            gradient -= d_entropy * (p * (log_p + entropy))
            gradient += 2 * d_squares * p * (p * (1 / sum_sq_probs) - 1)
            if teacher is not None:
                t_logits = _load(teacher, columns, teacher_scale, teacher_cap, VOCABULARY)[1]
                log_t = t_logits - teacher_peak - teacher_log_total
                if beta == 0:
                    gradient += d_divergence * (p - tl.exp(log_t))
                else:
                    log_m = _log_mixture(log_p, log_t, log_own_share, log_teacher_share)
                    gradient += d_divergence * own_weight * (p * (log_p - log_m - own_kl))
            result = (gradient * slope).to(logits.dtype.element_ty)
            tl.store(logits + columns, result, mask=columns < VOCABULARY)


def fused_softmax(
    chunk: Chunk, names: Collection[str], upstream: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A `Softmax` for contiguous logits and no `support`."""
    logits, teacher, beta = chunk.logits, chunk.teacher, float(chunk.beta)
    rows, vocabulary = logits.raw.shape
    readings = given = logits.raw.new_empty(rows, len(READINGS), dtype=torch.float32)
    if upstream:
        zeros = readings.new_zeros(rows)
        given = torch.stack([upstream.get(name, zeros) for name in READINGS], 1).float()
    with torch.cuda.device_of(logits.raw):
        _softmax[(rows,)](
            logits.raw,
            chunk.labels.contiguous(),
            readings,
            given,
            int(bool(upstream)),
            *_scale_and_cap(logits),
            teacher and teacher.raw,
            *_scale_and_cap(teacher or logits),
            beta,
            math.log1p(-beta) if beta < 1 else -math.inf,
            math.log(beta) if beta > 0 else -math.inf,
            VOCABULARY=vocabulary,
            # The largest blocks whose registers leave room for three programs on a multiprocessor.
            BLOCK=2048 if teacher else 4096,
            num_warps=8,
        )
    read = dict(zip(READINGS, readings.unbind(1), strict=True))
    return {name: read[name].bool() if name == "correct" else read[name] for name in names}


def _scale_and_cap(logits: Logits) -> tuple[float, float]:
    """As floats, since Triton would compile another binary for integers."""
    return float(logits.scale), float(logits.cap or 0)
