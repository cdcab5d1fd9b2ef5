"""The rows of the contract suite. To put a new block under the six promises, add it to BLOCKS."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

from safeops import CacheIndex, KVCache, Segments, linear_attention, segment_fsm
from safeops.hf import Decoder
from tests.helpers import DEVICE, needs_triton, randn, tiny_model

BATCH = 2
ROWS = 3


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


class Segmenter(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, tokens, previous):
        return segment_fsm(tokens, 0, 1, (2, 3), previous=previous, backend=self.backend)


def segmenter_inputs(length):
    tokens, states, counts = (torch.randint(5, (BATCH, n), device=DEVICE) for n in (length, 4, 4))
    return tokens, Segments(states.int(), counts.int(), states >= 1, states == 4)


def filled(module):
    for cache in module.modules():
        if isinstance(cache, KVCache):
            cache.keys.normal_()
            cache.values.normal_()
    return module


def random_index(length):
    positions = torch.randint(60, (BATCH, 1)) + torch.arange(length)
    positions[1, torch.randint(length + 1, ()) :] = -1
    return CacheIndex(positions.to(DEVICE), torch.randperm(ROWS)[:BATCH].to(DEVICE))


def build_cache(backend):
    return filled(KVCache(ROWS, 2**15, 1, 16, device=DEVICE, backend=backend))


def cache_inputs(length):
    return *(randn(BATCH, length, heads, 16) for heads in (4, 1, 1)), random_index(length)


def build_decoder():
    pytest.importorskip("transformers")
    return filled(Decoder(tiny_model(), ROWS, 2**15))


def decoder_inputs(length):
    return torch.randint(97, (BATCH, length), device=DEVICE), random_index(length)


BLOCKS = {
    "segment_fsm-scan": Block(partial(Segmenter, "scan"), segmenter_inputs, is_loop=True),
    "Decoder": Block(build_decoder, decoder_inputs, has_cache=True),
}
for name in ("torch", "triton"):
    BLOCKS |= {
        f"linear_attention-{name}": Block(
            partial(Linear, name), linear_inputs, differentiable=True
        ),
        f"linear_attention-options-{name}": Block(
            partial(LinearWithOptions, name), linear_option_inputs, differentiable=True
        ),
        f"KVCache-{name}": Block(partial(build_cache, name), cache_inputs, has_cache=True),
        f"segment_fsm-{name}": Block(partial(Segmenter, name), segmenter_inputs),
    }


def for_blocks(wanted=lambda block: True):
    return pytest.mark.parametrize(
        "block",
        [
            pytest.param(block, id=name, marks=[needs_triton] if "triton" in name else [])
            for name, block in BLOCKS.items()
            if wanted(block)
        ],
    )
