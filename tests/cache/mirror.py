"""Drives a cache of any kind, beside plain buffers that the reference reads."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import CacheIndex, KVCache
from safeops.cache import reference
from tests.helpers import DEVICE, assert_near, randn

FP8 = torch.float8_e4m3fn


def span(start, count, left=0, right=0):
    return [-1] * left + list(range(start, start + count)) + [-1] * right


def poisoned(cache):
    """What unused slots hold must never matter."""
    for buffer in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
        if buffer is not None:
            buffer.copy_(torch.full(buffer.shape, torch.nan))
    return cache


def contents(cache):
    """The bytes of all that a call may write."""
    buffers = (x for name, x in cache.named_buffers() if name != "_fault")
    return [x.clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in buffers]


def assert_refused(cache, call, message):
    """On the spot or by check, and with nothing written."""
    before = contents(cache)
    with pytest.raises(IndexError, match=message):
        call(), cache.check()
    assert all(map(torch.equal, contents(cache), before))


class Mirror:
    """`page_size` makes the cache paged, with shuffled pages. `ring` is a ring's length."""

    def __init__(
        self,
        rows,
        length,
        kv_heads=2,
        head_dim=16,
        *,
        group=2,
        page_size=None,
        ring=None,
        fp8=False,
        dtype=torch.float32,
        **options,
    ):
        options["dtype"] = FP8 if fp8 else dtype
        self.table = None
        if page_size is None:
            cache = KVCache(rows, ring or length, kv_heads, head_dim, ring=bool(ring), **options)
        else:
            pages = rows * -(-length // page_size)
            cache = KVCache.paged(pages, page_size, kv_heads, head_dim, **options)
            self.table = torch.randperm(pages, device=cache.keys.device).view(rows, -1)
        self.cache, self.device = poisoned(cache), cache.keys.device
        self.dtype, self.heads = dtype, (kv_heads * group, kv_heads)
        self.kept = reference.through_fp8 if fp8 else torch.Tensor.double
        shape = rows, length, kv_heads, head_dim + cache.value_dim
        both = torch.full(shape, torch.nan, dtype=torch.float64, device=self.device)
        self.keys, self.values = both.split([head_dim, cache.value_dim], 3)
        if cache.latent:
            self.values = self.keys[..., : cache.value_dim]

    def tensor(self, values):
        return torch.tensor(values, device=self.device, dtype=torch.int64)

    def qkv(self, batch, length):
        like = {"dtype": self.dtype, "device": self.device}
        q, k = (randn(batch, length, heads, self.keys.shape[3], **like) for heads in self.heads)
        return [
            q,
            k,
            None if self.cache.latent else randn(*k.shape[:3], self.cache.value_dim, **like),
        ]

    def index(self, sequences, rows=None, packed=False, tail=0):
        """With `packed`, the sequences may differ in length, and `tail` tokens follow them."""
        table = self.table
        if table is not None:
            table = table[self.tensor(rows or list(range(len(sequences))))]
        rows = None if rows is None else self.tensor(rows)
        if not packed:
            return CacheIndex(self.tensor(sequences), rows, page_table=table)
        positions = [p for sequence in sequences for p in sequence] + list(range(tail))
        offsets = self.tensor([0, *accumulate(map(len, sequences))])
        return CacheIndex(self.tensor([positions]), rows, page_table=table, cu_seqlens=offsets)

    def fill(self, length):
        """Write every row's first tokens, in calls that any ring takes."""
        cache, rows = self.cache, len(self.keys)
        piece = cache.keys.shape[1] - cache.window + 1 if cache.ring else length
        _, k, v = self.qkv(rows, length)
        self.keys[:, :length] = self.kept(k)
        if v is not None:
            self.values[:, :length] = self.kept(v)
        for start in range(0, length, piece):
            index = self.index([span(start, min(piece, length - start))] * rows)
            tokens = slice(start, start + piece)
            cache.write(k[:, tokens], None if v is None else v[:, tokens], index)
        return self

    def step(self, sequences, rows=None, *, packed=False, tail=0, qkv=None, apart=False, **scoring):
        """One call, or with `apart` a write and an attend, gives the reference's result."""
        index = self.index(sequences, rows, packed, tail)
        q, k, v = qkv or self.qkv(*index.positions.shape)
        if apart:
            self.cache.write(k, v, index)
            out = self.cache.attend(q, index, **scoring)
        else:
            out = self.cache(q, k, v, index, **scoring)
        self.cache.check()

        expected, offset = self.values.new_zeros(*q.shape[:3], self.values.shape[3]), 0
        for n, sequence in enumerate(sequences):
            at = slice(0, 1) if packed else slice(n, n + 1), slice(offset, offset + len(sequence))
            where = self.tensor([sequence]), self.tensor([n if rows is None else rows[n]])
            reference.write(self.keys, self.kept(k[at]), *where)
            if v is not None:
                reference.write(self.values, self.kept(v[at]), *where)
            expected[at] = reference.attend(
                self.keys, self.values, q[at], *where, window=self.cache.window, **scoring
            )
            offset += packed * len(sequence)
        assert out.dtype == q.dtype
        assert_near(out, expected)
        assert not out[(expected == 0).flatten(2).all(2)].any()
        return out


def for_random_sessions(backend):
    """Runs a function of a random generator. Hypothesis always tries the simplest session first."""
    interpreted = backend == "triton" and DEVICE == "cpu"
    options = settings(max_examples=2 if interpreted else 6)
    return lambda session: options(given(st.randoms())(session))
