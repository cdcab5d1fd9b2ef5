"""The rows of the contract suite. To put a new block under the six promises, add it to BLOCKS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

from safeops import (
    CacheIndex,
    ChatFormat,
    ChatSegmenter,
    KVCache,
    Segments,
    StateCache,
    TokenFSM,
    causal_conv1d,
    linear_attention,
    sample,
    scan,
    segment_fsm,
    while_loop,
)
from safeops.cache.kv import full_ledger
from safeops.hf import Decoder
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Mamba2, Scalar
from tests.helpers import DEVICE, needs_triton, randn, tiny_model, tiny_variant

BATCH = 2
ROWS = 3
PAGES = 2**14
GATED_DELTA = partial(GatedDeltaNet, 32, 1, num_value_heads=2, key_dim=16)
KDA, MAMBA2 = (
    partial(GATED_DELTA, decay="channel"),
    partial(Mamba2, 32, 2, state_dim=16, head_dim=16),
)


@dataclass
class Block:
    build: Callable[[], nn.Module]  # a new instance of one configuration
    inputs: Callable[[int], tuple]  # new random arguments, of this length
    differentiable: bool = False
    has_cache: bool = False
    is_loop: bool = False  # on torch's loop operators, which keep promises 1 to 3 only


class Linear(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, q, k, v, state):
        return linear_attention(
            q, k, v, initial_state=state, output_final_state=True, backend=self.backend
        )


def linear_inputs(length):
    return *(randn(BATCH, length, 1, size) for size in (16, 16, 32)), randn(BATCH, 1, 16, 32)


class LinearWithOptions(Linear):
    def forward(self, q, k, v, state, log_decay, cu_seqlens):
        options = {"log_decay": log_decay, "cu_seqlens": cu_seqlens, "backend": self.backend}
        return linear_attention(
            q,
            k,
            v,
            initial_state=state,
            output_final_state=True,
            normalize=True,
            qk_l2norm=True,
            **options,
        )


def linear_option_inputs(length):
    q, k = (randn(1, length, 1, 16).abs() for _ in range(2))
    offsets = torch.randint(length + 1, (4,)).sort().values * (torch.arange(4) > 0)
    state, log_decay = randn(3, 2, 16, 9).abs(), -randn(1, length, 2).abs() / 8
    return q, k, randn(1, length, 2, 8), state, log_decay, offsets.to(DEVICE)


class DeltaRule(Linear):
    def forward(self, q, k, v, state, log_decay, cu_seqlens, beta):
        options = {
            "log_decay": log_decay,
            "beta": beta,
            "cu_seqlens": cu_seqlens,
            "qk_l2norm": True,
        }
        return linear_attention(
            q, k, v, initial_state=state, output_final_state=True, backend=self.backend, **options
        )


def delta_rule_inputs(length):
    q, k, v, state, *others = linear_option_inputs(length)
    return q - 1, k - 1, v, state[..., :8].clone(), *others, randn(1, length, 2).sigmoid()


def channel_inputs(length):
    q, k, v, state, _, *others = delta_rule_inputs(length)
    return q, k, v, state, -randn(1, length, 2, 16).abs() / 8, *others


class Convolution(Linear):
    def forward(self, x, weight, bias, cu_seqlens):
        options = {"activation": "silu", "cu_seqlens": cu_seqlens, "backend": self.backend}
        return causal_conv1d(x, weight, bias, **options)


def convolution_inputs(length):
    return randn(1, length, 8), randn(8, 3), randn(8), linear_option_inputs(length)[-1]


class FusedLayer(nn.Module):
    """On its kernels, where its parts are ops of their own."""

    def __init__(self, make, cached):
        super().__init__()
        self.layer = make(device=DEVICE, backend="triton")
        self.cache = self.layer.make_cache(2**12, 8) if cached else None

    def forward(self, x, where):
        if self.cache is None:
            return self.layer(x, cu_seqlens=where)
        return self.layer(x[:, :1], self.cache, CacheIndex(where.positions[:, :1], where.rows))


class Segmenter(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, tokens, previous):
        return segment_fsm(tokens, 0, 1, (2, 3), previous=previous, backend=self.backend)


def segmenter_inputs(length):
    tokens, states, counts = (torch.randint(5, (BATCH, n), device=DEVICE) for n in (length, 4, 4))
    return tokens, Segments(states.int(), counts.int(), states >= 1, states == 4)


class Machines(nn.Module):
    """One whose steps fit in a word, one whose steps don't, and one that is walked in order."""

    def __init__(self, backend):
        super().__init__()
        self.machines = nn.ModuleList(
            TokenFSM(torch.rand(n, 3).argsort(0), [0, 1, 2, 1], 1, device=DEVICE, backend=backend)
            for n in (5, 9, 300)
        )
        table = [[0, 0, 0], [0, 2, 1], [0, 0, 1]]
        self.constraint = TokenFSM(table, [0, 1, 2, 1], dead=0, device=DEVICE)

    def forward(self, tokens, state, mask, reset):
        states = [fsm(tokens, state, mask=mask, reset=reset) for fsm in self.machines]
        return [*states, self.constraint.allowed(states[0] % 3)]


def machine_inputs(length):
    tokens, chance = torch.randint(6, (BATCH, length), device=DEVICE), randn(BATCH, length)
    return tokens, torch.randint(5, (BATCH,), device=DEVICE), chance > -1, chance.abs() > 2


class Chat(nn.Module):
    def __init__(self):
        super().__init__()
        texts = ["<", ">", "user\n", "assistant\n", "a", "b"]
        self.chat = ChatSegmenter(texts, ChatFormat("<", ">"), device=DEVICE)

    def forward(self, tokens, mask, starts):
        flags = {"attention_mask": mask, "document_starts": starts}
        segments = self.chat(tokens, **flags, previous=self.chat(tokens))
        return segments, segments.cu_seqlens(99), self.chat.labels(tokens, "other", **flags)


def chat_inputs(length):
    tokens, _, mask, starts = machine_inputs(length)
    return tokens, mask, starts


class Loops(nn.Module):
    def forward(self, xs, carry):
        def step(carry, x):
            return torch.tanh(carry + x), carry * x

        def halve(n, x):
            return n + 1, x * carry / 2

        last, ys = scan(step, carry, xs, dim=1, unroll=4, backend="torch")
        return ys, while_loop(
            lambda n, _: n < 3, halve, (xs.new_zeros((), dtype=torch.int64), last)
        )[1]


def loop_inputs(length):
    return randn(BATCH, length, 3), randn(BATCH, 3)


class FusedScan(nn.Module):
    """A closure, an integer carry, and an axis that stays on chip."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(3))

    def forward(self, xs, carry):
        def step(carry, x):
            h = torch.tanh(carry[0] * self.weight + x / carry[1])
            return (h, carry[1] + 1), h.softmax(1)

        init = carry, xs.new_ones((), dtype=torch.int64)
        (last, _), ys = scan(step, init, xs, dim=1, backend="triton")
        return last, ys


class Rollbacks:
    """Each call starts before the last one did, so that its history is there in any row."""

    latest = 0

    @classmethod
    def starts(cls, most):
        starts = (min(cls.latest, most) - torch.randint(3, (BATCH,))).clamp(min=0)
        cls.latest = max(int(starts.min()), 1)
        return starts


def filled(module):
    """As if one sequence had written every slot."""
    Rollbacks.latest = 60
    for cache in module.modules():
        if isinstance(cache, KVCache):
            cache._ledger.copy_(full_ledger(cache.keys, ring=cache.ring))
            for buffer in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
                if buffer is not None:
                    buffer.copy_(torch.randn(buffer.shape))
    return module


def random_index(length):
    positions = Rollbacks.starts(most=60)[:, None] + torch.arange(length)
    positions[1, torch.randint(length + 1, ()) :] = -1
    return CacheIndex(positions.to(DEVICE), torch.randperm(ROWS)[:BATCH].to(DEVICE))


def build_cache(backend):
    return filled(KVCache(ROWS, 2**15, 1, 16, device=DEVICE, backend=backend))


def cache_inputs(length):
    return *(randn(BATCH, length, heads, 16) for heads in (4, 1, 1)), random_index(length)


class Latent(nn.Module):
    def __init__(self, backend):
        super().__init__()
        options = {"value_dim": 8, "latent": True, "device": DEVICE, "backend": backend}
        self.cache = filled(KVCache(ROWS, 2**15, 1, 16, **options))

    def forward(self, q, k, index):
        return self.cache(q, k, None, index)


def latent_inputs(length):
    q, k, _, index = cache_inputs(length)
    return q, k, index


class Paged(nn.Module):
    """Packed, windowed and in fp8, with a copy, a write and an attend that are separate calls."""

    def __init__(self, backend):
        super().__init__()
        options = {"window": 24, "dtype": torch.float8_e4m3fn, "backend": backend}
        self.cache = filled(KVCache.paged(PAGES, 16, 1, 16, device=DEVICE, **options))

    def forward(self, q, k, v, index, sinks):
        self.cache.copy_rows(index.page_table[:, 0], index.page_table[:, 1])
        self.cache.write(k, v, index)
        return self.cache.attend(q, index, softcap=3.0, sinks=sinks)


def packed_index(length):
    """Two sequences, and perhaps some spare tokens."""
    middle, end = torch.randint(length + 1, (2,)).sort().values.tolist()
    starts = Rollbacks.starts(most=15) - torch.tensor([0, middle])
    positions = torch.arange(length) + starts[(torch.arange(length) >= middle) * 1]
    table = torch.randperm(PAGES)[:44].view(2, 22).to(DEVICE)
    offsets = torch.tensor([0, middle, max(end, 1)], device=DEVICE)
    return CacheIndex(positions[None].to(DEVICE), page_table=table, cu_seqlens=offsets)


def paged_inputs(length):
    return *(randn(1, length, heads, 16) for heads in (4, 1, 1)), packed_index(length), randn(4)


def build_ring(backend):
    return filled(KVCache(ROWS, 2**16, 1, 16, window=24, ring=True, device=DEVICE, backend=backend))


def ring_inputs(length):
    *qkv, index = cache_inputs(length)
    positions = torch.where(index.positions < 0, -1, torch.arange(length, device=DEVICE))
    return *qkv, CacheIndex(positions, index.rows)  # from 0, as the ring holds no history


class State(nn.Module):
    def __init__(self, backend):
        super().__init__()
        options = {"conv_dim": 6, "conv_size": 3, "device": DEVICE, "backend": backend}
        self.state = StateCache(2**12, 2, 16, 8, **options)

    def forward(self, q, k, v, index, gate, x, weight):
        out = self.state(q, k, v, index, log_decay=-gate, beta=gate, qk_l2norm=True)
        self.state.copy_rows(index.rows, index.rows + ROWS)
        return out, self.state.convolve(x, weight, index)


def state_inputs(length):
    *qk, _, index = ring_inputs(length)
    tokens = randn(BATCH, length, 2, 8), index, randn(BATCH, length, 2).sigmoid()
    return qk[1], qk[0][:, :, :1].clone(), *tokens, randn(BATCH, length, 6), randn(6, 3)


class Layers(nn.Module):
    def __init__(self, cached):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                Attention(32, 2, num_kv_heads=1, window=24, qk_norm=True, device=DEVICE),
                LinearAttention(32, 2, decay="fixed", device=DEVICE),
                GATED_DELTA(device=DEVICE),
                MAMBA2(device=DEVICE),
            ]
        )
        self.gain = Scalar(torch.rand(()).item() + 1, device=DEVICE)
        if cached:
            self.caches = nn.ModuleList(layer.make_cache(ROWS, 2**16) for layer in self.layers)

    def forward(self, x, where):
        if isinstance(where, CacheIndex):
            pairs = zip(self.layers, self.caches, strict=True)
            return [layer(x * self.gain(), cache, where) for layer, cache in pairs]
        return [layer(x * self.gain(), cu_seqlens=where) for layer in self.layers]


def training_inputs(length):
    offsets = torch.randint(length + 1, (4,)).sort().values * (torch.arange(4) > 0)
    return randn(1, length, 32), offsets.clamp(min=torch.arange(4) // 3).to(DEVICE)


def serving_inputs(length):
    return randn(BATCH, length, 32), ring_inputs(length)[3]


def build_decoder():
    pytest.importorskip("transformers")
    return filled(Decoder(tiny_model(), ROWS, 2**15))


class PagedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        pytest.importorskip("transformers")
        self.decoder = filled(Decoder(tiny_variant("gemma2"), ROWS, 352, num_pages=PAGES))

    def forward(self, tokens, index):
        return self.decoder(tokens, index, last_only=True)


def paged_decoder_inputs(length):
    return torch.randint(97, (1, length), device=DEVICE), packed_index(length)


def decoder_inputs(length):
    return torch.randint(97, (BATCH, length), device=DEVICE), random_index(length)


class Sampler(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, logits, allowed, numbers, integers):
        settings = dict(zip(("temperature", "top_p", "min_p"), numbers, strict=True))
        settings |= dict(zip(("top_k", "seeds", "positions"), integers, strict=True))
        return sample(logits, allowed=allowed, backend=self.backend, **settings)


def sampler_inputs(length):
    numbers, integers = torch.rand(3, length), torch.randint(99, (3, length))
    return randn(length, 280), randn(length, 280) > 0, numbers.to(DEVICE), integers.to(DEVICE)


BLOCKS = {
    **{
        f"segment_fsm-{name}": Block(partial(Segmenter, name), segmenter_inputs, is_loop=True)
        for name in ("scan", "while_loop")
    },
    "loops": Block(Loops, loop_inputs, differentiable=True, is_loop=True),
    "fused-triton": Block(FusedScan, loop_inputs, differentiable=True),
    "ChatSegmenter": Block(Chat, chat_inputs),
    "layers": Block(partial(Layers, cached=False), training_inputs, differentiable=True),
    "layers-cached": Block(partial(Layers, cached=True), serving_inputs, has_cache=True),
    **{
        f"{name}-triton": Block(
            partial(FusedLayer, make, False), training_inputs, differentiable=True
        )
        for name, make in {"GatedDeltaNet": GATED_DELTA, "KDA": KDA, "Mamba2": MAMBA2}.items()
    },
    **{
        f"{name}-step-triton": Block(
            partial(FusedLayer, make, True), serving_inputs, has_cache=True
        )
        for name, make in {"GatedDeltaNet": GATED_DELTA, "KDA": KDA}.items()
    },
    "Decoder": Block(build_decoder, decoder_inputs, has_cache=True),
    "Decoder-paged": Block(PagedDecoder, paged_decoder_inputs, has_cache=True),
}
for name in ("torch", "triton"):
    BLOCKS |= {
        f"linear_attention-{name}": Block(
            partial(Linear, name), linear_inputs, differentiable=True
        ),
        f"linear_attention-options-{name}": Block(
            partial(LinearWithOptions, name), linear_option_inputs, differentiable=True
        ),
        f"linear_attention-delta-{name}": Block(
            partial(DeltaRule, name), delta_rule_inputs, differentiable=True
        ),
        f"linear_attention-channel-{name}": Block(
            partial(DeltaRule, name), channel_inputs, differentiable=True
        ),
        f"causal_conv1d-{name}": Block(
            partial(Convolution, name), convolution_inputs, differentiable=True
        ),
        f"KVCache-{name}": Block(partial(build_cache, name), cache_inputs, has_cache=True),
        f"KVCache-paged-{name}": Block(partial(Paged, name), paged_inputs, has_cache=True),
        f"KVCache-latent-{name}": Block(partial(Latent, name), latent_inputs, has_cache=True),
        f"KVCache-ring-{name}": Block(partial(build_ring, name), ring_inputs, has_cache=True),
        f"StateCache-{name}": Block(partial(State, name), state_inputs, has_cache=True),
        f"sample-{name}": Block(partial(Sampler, name), sampler_inputs),
        f"segment_fsm-{name}": Block(partial(Segmenter, name), segmenter_inputs),
        f"TokenFSM-{name}": Block(partial(Machines, name), machine_inputs),
    }


def for_blocks(wanted=lambda block: True, slow=()):
    """Rows whose names hold a word in `slow` are left out of the default run."""
    rows = []
    for name, block in BLOCKS.items():
        marks = [needs_triton] * ("triton" in name)
        marks += [pytest.mark.slow] * any(word in name for word in ("Decoder-paged", *slow))
        rows += [pytest.param(block, id=name, marks=marks)] * wanted(block)
    return pytest.mark.parametrize("block", rows)
