"""Token-by-token loops that stand in for the GPU kernels, and are the scans' reference."""

import torch
import torch.nn.functional as F


def delta_kernel(q, k, v, g, beta, initial_state=None, cu_seqlens=None, **options):
    """The recurrence as defined, with flash-linear-attention's signature."""
    if options["use_qk_l2norm_in_kernel"]:
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q, k = (each.repeat_interleave(v.size(2) // each.size(2), 2) for each in (q, k))
    q, g = q * q.size(3) ** -0.5, g.to(v)
    starts, outputs = [] if cu_seqlens is None else cu_seqlens.tolist(), []
    state = zero = v.new_zeros(1, v.size(2), k.size(3), v.size(3))
    state = state if initial_state is None else initial_state.to(v)
    for t in range(q.size(1)):
        state = (zero if t in starts else state) * g[:, t, :, None, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state


def mamba_kernel(x, dt, A, B, C, initial_states=None, seq_idx=None, **options):
    """The same with mamba_ssm's."""
    dt, outputs = F.softplus(dt + options["dt_bias"]).clamp(*options["dt_limit"]), []
    B, C = (each.repeat_interleave(x.size(2) // each.size(2), 2) for each in (B, C))
    state = zero = x.new_zeros(1, *x.shape[2:], B.size(3))
    state = state if initial_states is None else initial_states.to(x)
    for t in range(x.size(1)):
        if seq_idx is not None and t and seq_idx[0, t] != seq_idx[0, t - 1]:
            state = zero
        added = torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t])
        state = state * (dt[:, t] * A).exp()[..., None, None] + added
        outputs.append(torch.einsum("bhn,bhpn->bhp", C[:, t], state))
    output = torch.stack(outputs, 1)
    if options["D"] is not None:
        output = output + options["D"][:, None] * x
    return (output, state) if options.get("return_final_states") else output
