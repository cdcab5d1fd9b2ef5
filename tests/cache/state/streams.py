"""Whole sequences with their float64 results, to be fed to a StateCache in pieces."""

from dataclasses import dataclass

import torch
from torch.nn.functional import conv1d, pad

from safeops import CacheIndex, StateCache
from safeops.linear import reference
from tests.helpers import DEVICE, randn

VARIANTS = ["plain", "decay", "normalize", "delta", "gla", "kda"]


@dataclass
class Model:
    variant: str = "delta"
    dtype: torch.dtype = torch.float32
    key_dim: int = 16
    value_dim: int = 8
    conv_dim: int = 5
    conv_size: int = 4
    heads: int = 2

    def __post_init__(self):
        self.weight = randn(self.conv_dim, self.conv_size, dtype=self.dtype)
        self.options = {"qk_l2norm": self.variant in ("delta", "kda")}

    def make_cache(self, rows, backend):
        """Full of NaN, which a sequence that starts at 0 must never see."""
        cache = StateCache(
            *(rows, self.heads, self.key_dim, self.value_dim),
            normalize=self.variant == "normalize",
            conv_dim=self.conv_dim,
            conv_size=self.conv_size,
            dtype=torch.promote_types(self.dtype, torch.float32),
            device=DEVICE,
            backend=backend,
        )
        cache.states.fill_(torch.nan)
        cache.history.fill_(torch.nan)
        return cache

    def stream(self, length):
        """Its inputs and results by name, each with time first."""
        q, k = randn(2, length, 1, self.key_dim, dtype=self.dtype)
        found = {"q": q, "k": k, "v": randn(length, self.heads, self.value_dim, dtype=self.dtype)}
        if self.variant == "normalize":
            q.abs_(), k.abs_()
        if self.variant != "plain":
            channels = [self.key_dim] if self.variant in ("gla", "kda") else []
            found["log_decay"] = -randn(length, self.heads, *channels).abs() / 8
        if self.variant in ("delta", "kda"):
            found["beta"] = randn(length, self.heads).sigmoid()
        out, _ = reference.linear_attention(
            **{name: x[None] for name, x in found.items()},
            normalize=self.variant == "normalize",
            **self.options,
        )
        x = randn(length, self.conv_dim, dtype=self.dtype)
        padded = pad(x.double().T, (self.conv_size - 1, 0))
        y = conv1d(padded, self.weight.double()[:, None], groups=self.conv_dim).T
        return found | {"x": x, "out": out[0], "y": y, "positions": torch.arange(length).to(DEVICE)}

    def run(self, cache, batch, rows=None, cu_seqlens=None):
        index = CacheIndex(batch["positions"], integers(rows), cu_seqlens=integers(cu_seqlens))
        gates = {name: batch[name] for name in ("log_decay", "beta") if name in batch}
        out = cache(batch["q"], batch["k"], batch["v"], index, **gates, **self.options)
        return out, cache.convolve(batch["x"], self.weight, index)


def integers(values):
    return None if values is None else torch.tensor(values, device=DEVICE)


def piece(stream, start, stop, left=0, right=0):
    """Some of its tokens, between padding that holds NaN and gives zeros."""
    fills = {"positions": -1, "out": 0, "y": 0}
    return {
        name: pad(
            x[start:stop], (0, 0) * (x.ndim - 1) + (left, right), value=fills.get(name, torch.nan)
        )
        for name, x in stream.items()
    }


def stacked(*pieces):
    return {name: torch.stack([x[name] for x in pieces]) for name in pieces[0]}


def joined(*pieces):
    return {name: torch.cat([x[name] for x in pieces])[None] for name in pieces[0]}
