"""A user's own recurrent layer, and the scans, against token-by-token loops on single documents."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from scheduler_service.errors import InputError
from tests.rank_pool import shared_groups
from tests.recurrent.kernels import delta_kernel, mamba_kernel
from trainer.attention import PackLayout, shard_indices
from trainer.groups import CpGroup
from trainer.recurrent import Stretch, scans

WIDTH = 6  # of the convolution: more than some stretches hold
# Documents that span every rank, end where a rank ends, hold one token, or are all padding.
PACKS = [[37], [5], [8, 8, 8, 8], [1, 30, 2, 0, 11], [12, 1]]


def convolution(weight):
    return lambda rows: F.conv1d(F.pad(rows.T, (WIDTH - 1, 0)), weight, groups=len(weight)).T


def decayed_sums(x, gates):
    state, outputs = 0, []
    for value, gate in zip(x, gates, strict=True):
        outputs.append(state := gate * state + value)
    return torch.stack(outputs)


def own_layer(x, weight, layout):
    """The example of docs/models.md."""
    stretch = Stretch.of(layout)
    x = stretch.convolve(convolution(weight), stretch.enter(x), WIDTH)
    gates = x.sigmoid().split(stretch.lengths)
    pieces = [decayed_sums(*each) for each in zip(x.split(stretch.lengths), gates, strict=True)]
    entering = stretch.entering_state(gates[-1].prod(0), pieces[-1][-1])
    pieces[0] = pieces[0] + gates[0].cumprod(0) * entering
    return stretch.leave(torch.cat(pieces))


def own_layer_plainly(x, weight):
    x = convolution(weight)(x)
    return decayed_sums(x, x.sigmoid())


def delta_rule(x, _weight):
    q, k, v = x.view(-1, 3, 2, 2).unbind(1)
    rows = q, F.normalize(k, dim=-1), v, -0.1 * x[:, :2].sigmoid(), x[:, 2:4].sigmoid()
    return scans.DeltaRule(delta_kernel, normalize=False), rows


def mamba2(x, weight):
    rows = x[:, :4].view(-1, 4, 1), x[:, 8:], x[:, 4:8].view(-1, 2, 2), x[:, 6:10].view(-1, 2, 2)
    decay, bias = -0.1 * weight[:4, 0, 0].exp(), weight[:4, 0, 1]
    return scans.Mamba2(mamba_kernel, decay, 8, None, bias, True, (0.1, 1.0)), rows


def scanned(make, packed):
    def on_pack(x, weight, layout):
        stretch = Stretch.of(layout)
        scan, rows = make(stretch.enter(x), weight)
        return stretch.leave(scan(stretch, *rows, packed=packed).flatten(1))

    def plainly(x, weight):
        scan, rows = make(x, weight)
        return scan.block(rows, None)[0].flatten(1)

    return on_pack, plainly


def worst_errors(size):
    """Of outputs and gradients. The weight's gradient is summed over the group."""
    group, errors = shared_groups([size])[size], {}
    layers = {"own": (own_layer, own_layer_plainly)}
    for make, packed in itertools.product((delta_rule, mamba2), (False, True)):
        layers[make.__name__, packed] = scanned(make, packed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scans, "_PLAIN_BLOCK", 4)
        for (name, (on_pack, plainly)), lengths in itertools.product(layers.items(), PACKS):
            padded = [max(n, 1) + -max(n, 1) % (2 * size) for n in lengths]
            generator = torch.Generator().manual_seed(0)
            x, weight, upstream = (
                torch.randn(shape, dtype=torch.float64, generator=generator)
                for shape in ((sum(padded), 12), (12, 1, WIDTH), (sum(padded), 1))
            )
            real = np.concatenate([np.arange(p) < n for n, p in zip(lengths, padded, strict=True)])
            inputs = x.requires_grad_(), weight.requires_grad_()
            upstream[~real], held = 0, shard_indices(padded, size, group.index)

            ours = on_pack(x[held], weight, PackLayout(lengths, padded, group))
            mine = torch.autograd.grad(
                (ours * upstream[held]).sum(), inputs, materialize_grads=True
            )
            for gradient in mine:
                torch.distributed.all_reduce(gradient, group=group.process_group)
            theirs = torch.cat([plainly(document, weight) for document in x.split(padded)])
            due = torch.autograd.grad((theirs * upstream).sum(), inputs, materialize_grads=True)
            for a, b in zip((ours, *mine), (theirs[held], *due), strict=True):
                error = ((a - b).abs().max() / b.abs().max().clamp(min=1)).item()
                errors[name] = max(errors.get(name, 0), error)
    return errors


@pytest.mark.parametrize("size", [pytest.param(3, marks=pytest.mark.slow), 4])
def test_state_and_convolutions_cross_ranks_but_no_documents(ranks, size):
    for errors in ranks.run(size, worst_errors, size):
        assert errors.pop("own") < 1e-13
        assert max(errors.values()) < 1e-6, errors  # the scans pass their state in float32


def test_rows_in_another_dimension_are_refused():
    stretch = Stretch.of(PackLayout([5], [5], CpGroup((0,), 0, None)))
    with pytest.raises(InputError, match=r"shape \[1, 5, 3\], but this rank holds 5 tokens"):
        stretch.enter(torch.zeros(1, 5, 3))
