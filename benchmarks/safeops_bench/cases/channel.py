"""The operators with a decay for each key channel, GLA and KDA, beside fla's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from safeops_bench.cases import delta, linear
from safeops_bench.harness.case import Case, Contender, Setup

VARIANTS = ("kda", "gla", "kda-packed", "gla-packed")
# The second trains KDA faster, and keeps every chunk's state to do so.
FLA, FLA_KEEPING = PEERS = "fla chunk", "fla chunk, disable_recompute"


def _fla(name: str, family: str, device: torch.device, **options: Any) -> Contender:
    def call(*inputs: Tensor) -> Any:
        return linear.fla_operator(family, "chunk")(*inputs, **options)[0]

    reason = linear.why_no_fla(device)
    return Contender(name, None if reason else call, unavailable=reason)


def channel_decay(setup: Setup) -> Iterator[Case]:
    """The gates are in float32, and as these models start. Neither side has a floor under them."""
    batch, length, heads, dim = setup.sizes("batch", "length", "heads", "dim")
    (family, _, packed), device = setup.variant.partition("-"), setup.device
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    if packed:
        batch, length = 1, batch * length
        ours["cu_seqlens"] = offsets = delta.packed_offsets(length, device)
        theirs = ours | {"cu_seqlens_cpu": offsets.cpu()}
    q, k, v, d_out = (setup.randn(batch, length, heads, dim) for _ in range(4))
    named, noise = {"q": q, "k": k, "v": v}, torch.randn(q.shape, device=device)
    if family == "gla":
        named["log_decay"] = logsigmoid(noise) / 16
        peers = [_fla(FLA, family, device, **theirs)]
    else:
        named["log_decay"] = delta.new_models_decay(noise)
        named["beta"] = torch.randn(q.shape[:3], device=device).sigmoid()
        ours["qk_l2norm"] = theirs["use_qk_l2norm_in_kernel"] = True
        peers = [
            _fla(FLA, family, device, **theirs),
            _fla(FLA_KEEPING, family, device, **theirs, disable_recompute=True),
        ]
    shape = setup.shape | {"batch": batch, "length": length}
    yield from linear.both_passes(setup, shape, named, d_out, ours, peers)
