"""RecurrentGemma's convolution and its real-gated linear recurrent unit, on our caches.

    h ← a · h + x

That is Mamba-1's selective scan with a state of one entry, dt = −log a, and x / dt for its x.
"""

from typing import Any

import torch
from torch import Tensor

from safeops.cache import StateCache
from safeops.fused import selective_scan_on_cache
from safeops.hf.mixers import CacheRequest
from safeops.hf.recurrent.parts import PartKind, cache_of
from safeops.hf.recurrent.past import OwnCache
from safeops.hf.subclass import Mixin
from safeops_kernels.args import SelectiveInputs, state_dtype

DT_LIMITS = 2.0**-60, 2.0**10  # Their decays are exactly 1 and 0, even in float64.


class ConvMixin(Mixin):
    def forward(self, x: Tensor) -> Tensor:
        return OwnCache(*cache_of(self)).convolve(x.mT, self, with_silu=False).mT


class Convolution(PartKind):
    suffix, mixin = "Conv1d", ConvMixin

    def make_cache(self, module: Any, request: CacheRequest) -> StateCache:
        channels, _, size = module.weight.shape
        return request.state_cache(0, 0, 0, conv_dim=channels, conv_size=size)


class ScanMixin(Mixin):
    def _rnn_scan(self, hidden_states: Tensor, recurrent_gate: Tensor, **_: object) -> Any:
        wide = state_dtype(hidden_states)
        dt = (-recurrent_gate.to(wide).log()).clamp(*DT_LIMITS)
        ones = dt.new_ones(*dt.shape[:2], 1, 1)
        rate = -torch.ones_like(dt[0, 0, :, None])
        inputs = SelectiveInputs(hidden_states / dt, dt, ones, ones, rate)
        return selective_scan_on_cache(*cache_of(self), inputs).to(hidden_states.dtype), None


class Recurrence(PartKind):
    suffix, mixin = "Rglru", ScanMixin

    def make_cache(self, module: Any, request: CacheRequest) -> StateCache:
        return request.state_cache(len(module.recurrent_param), 1, 1)


MIXERS = Convolution(), Recurrence()
