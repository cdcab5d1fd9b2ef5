"""The gated delta rule as models call it, beside FlashQLA and fla."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from safeops.nn.recurrent import DecayGate
from safeops_bench.cases import linear
from safeops_bench.harness.case import Case, Contender, Setup

FLASH_QLA, FLA = PEERS = "FlashQLA", "fla chunk"
# The packed sequences of a row of 32,768 tokens. Other rows have them in proportion.
PACKED_LENGTHS = (4100, 31, 9000, 517, 2300, 1200, 6400, 90, 3000, 777, 3353, 2000)


def _why_no_flash_qla(setup: Setup) -> str | None:
    if find_spec("flash_qla") is None:
        return "not installed"
    if not setup.on_cuda:
        return "needs CUDA"
    return None if setup.shape["dim"] == 128 and setup.dtype.itemsize == 2 else "not for this shape"


def _peer(name: str, reason: str | None, load: Callable[[], Any], **options: Any) -> Contender:
    """Both peers take fla's arguments."""

    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        return load()(q, k, v, g=g, beta=beta, **options)[0]

    return Contender(name, None if reason else call, unavailable=reason)


def new_models_decay(noise: Tensor) -> Tensor:
    """Each head has a rate, and it or each of its channels a step, so some barely forget."""
    heads, *channels = noise.shape[2:]
    rates = noise.new_empty(heads, *[1] * len(channels)).uniform_(*DecayGate.RATES)
    steps = noise.new_empty(heads, *channels).uniform_(*map(math.log, DecayGate.STEPS))
    log_decay: Tensor = -rates * softplus(noise + steps)
    return log_decay


def packed_offsets(length: int, device: torch.device) -> Tensor:
    ends = [end * length // sum(PACKED_LENGTHS) for end in accumulate(PACKED_LENGTHS)]
    return torch.tensor([0, *ends], dtype=torch.int32, device=device)


def gated_delta_rule(setup: Setup) -> Iterator[Case]:
    batch, length, heads, value_heads, dim = setup.sizes(
        "batch", "length", "heads", "value_heads", "dim"
    )
    variant, offsets = setup.variant, None
    if variant == "packed":
        batch, length = 1, batch * length
        offsets = packed_offsets(length, setup.device)
    q, k = (setup.randn(batch, length, heads, dim) for _ in range(2))
    v, d_out = (setup.randn(batch, length, value_heads, dim) for _ in range(2))
    beta = torch.randn(v.shape[:3], device=setup.device).sigmoid()
    if not (l2norm := variant != "bare"):
        q, k = (x / x.norm(dim=3, keepdim=True) for x in (q, k))
    log_decay = new_models_decay(torch.randn_like(beta)) * (1e-4 if variant == "slow" else 1)
    named = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}

    theirs = {"cu_seqlens": offsets, "use_qk_l2norm_in_kernel": l2norm}
    flash_qla = partial(import_module, "flash_qla")
    fla = partial(linear.fla_operator, "gated_delta_rule", "chunk")
    peers = [
        _peer(
            FLASH_QLA,
            _why_no_flash_qla(setup),
            lambda: flash_qla().chunk_gated_delta_rule,
            **theirs,
        ),
        _peer(FLA, linear.why_no_fla(setup.device), fla, **theirs),
    ]
    shape = setup.shape | {"batch": batch, "length": length}
    options = {"cu_seqlens": offsets, "qk_l2norm": l2norm}
    yield from linear.both_passes(setup, shape, named, d_out, options, peers)
