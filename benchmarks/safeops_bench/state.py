"""One decode step of the gated delta rule: StateCache beside ops that return a new state."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from safeops import CacheIndex, StateCache, fla
from safeops.linear import reference
from safeops_bench.case import Case, Contender, for_reference
from safeops_bench.linear import fla_obstacle

GPU_SHAPE = {"batch": 256, "heads": 32, "dim": 128}
CPU_SHAPE = {"batch": 8, "heads": 16, "dim": 128}


def _ours(cache: StateCache, rows: Tensor, *inputs: Tensor) -> Tensor:
    """Each call is the next step: at position 0 it wouldn't read the state."""
    *qkv, g, beta = inputs
    index = CacheIndex(cache.next_positions[rows, None], rows)
    out: Tensor = cache(*qkv, index, log_decay=g, beta=beta, qk_l2norm=True)
    return out


def _functional(rule: Callable[..., Any], states: Tensor, *inputs: Tensor) -> Tensor:
    """With the states already in the batch's order, and the new ones left where they fall."""
    *qkv, g, beta = inputs
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out: Tensor = rule(*qkv, g=g, beta=beta, initial_state=states, **options)[0]
    return out


def cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    batch, heads, dim = shape.values()
    q, k, v = (torch.randn(batch, 1, heads, dim, dtype=dtype, device=device) for _ in range(3))
    g, beta = torch.randn(2, batch, 1, heads, device=device)
    inputs = q, k, v, logsigmoid(g) / 16, beta.sigmoid()
    cache = StateCache(batch, heads, dim, dim, device=device)
    cache.states.normal_()
    cache.next_positions.fill_(1)
    rows = torch.randperm(batch, device=device)
    states = cache.states[rows]

    q, k, v, g, beta, initial = map(for_reference, (*inputs, states))
    expected, _ = reference.linear_attention(
        q, k, v, initial, log_decay=g, beta=beta, qk_l2norm=True
    )
    peer = Contender("fla fused_recurrent", unavailable=fla_obstacle(device))
    if peer.unavailable is None:
        rule = import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
        peer.function = partial(_functional, rule, states)
    stateless = partial(_functional, fla.fused_recurrent_gated_delta_rule, states)
    yield Case(
        *("StateCache", "decode step", shape, inputs, [expected]),
        2 * states.nbytes + sum(x.nbytes for x in (*inputs, inputs[2])),
        Contender("safeops", partial(_ours, cache, rows)),
        [peer, Contender("safeops, no cache", stateless)],
    )
