"""The batched decode step on a CPU does what the loop over sequences does, refusals included."""

import copy
from dataclasses import replace
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import KVCache, PageAllocator
from safeops.cache import host_decode, torch_host
from tests.cache.mirror import poisoned
from tests.helpers import assert_near, spy

CHANGES = st.tuples(
    st.sampled_from(["positions", "page_table", "stamps", "swap_pages", "no_stamps"]),
    st.integers(0, 9),
    st.integers(0, 4),
    st.integers(-2, 14),
)


def project(cache, batch, length):
    sizes = (4, 4), (2, 4), (2, cache.value_dim)
    q, k, v = (torch.randn(batch, length, *size, dtype=torch.float64) for size in sizes)
    return q, k, None if cache.latent else v


def changed(index, name, row, column, value):
    if name == "no_stamps":
        return replace(index, stamps=None)
    if name == "swap_pages":
        index.page_table[row, column] = index.page_table[value % 10, column]
    elif (x := getattr(index, name)) is not None:
        x[row, column % x.shape[1]] = value
    return index


def outcome(cache, tokens, index):
    try:
        return cache(*tokens, index)
    except IndexError as error:
        return str(error)


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 10), min_size=8, max_size=8),
    st.sampled_from([None, 1, 2, 5]),
    st.lists(CHANGES, max_size=2),
    st.sampled_from([1, 2000, 2**21]),
    st.sampled_from([{}, {"value_dim": 3}, {"value_dim": 6}, {"value_dim": 3, "latent": True}]),
)
def test_it_equals_the_loop(lengths, window, changes, group_bytes, values):
    cache = poisoned(KVCache.paged(48, 3, 2, 4, window=window, dtype=torch.float64, **values))
    pages = PageAllocator(48, 3, 14)
    cache(*project(cache, 8, 10), pages.reserve(range(8), lengths, length=10))
    pages.fork(0, 8, cache)
    for step in range(3):
        index, tokens = pages.reserve(range(9), 1, batch_size=10), project(cache, 10, 1)
        for change in changes if step == 1 else []:
            index = changed(index, *change)
        twin = copy.deepcopy(cache)
        with mock.patch.object(host_decode, "MIN_BATCH", 99):
            expected = outcome(twin, tokens, index)
        with (
            mock.patch.object(host_decode, "GROUP_BYTES", group_bytes),
            spy(torch_host, "_attend_run") as loop,
        ):
            result = outcome(cache, tokens, index)
        assert not loop.called
        if isinstance(expected, str):
            assert result == expected
        else:
            assert_near(result, expected)
        for ours, theirs in zip(cache.buffers(), twin.buffers(), strict=True):
            assert torch.equal(ours.nan_to_num(), theirs.nan_to_num())
