import copy
import pickle
from collections import Counter
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from safeops import CacheFullError, CacheIndex, KVCache, PageAllocator, StateCache
from tests.helpers import DEVICE


class Model:
    """An allocator and its caches, beside one plain list of tokens for each sequence."""

    def __init__(self, num_pages, page_size, max_length, max_sequences):
        sizes = num_pages, page_size, max_length
        self.pages = PageAllocator(*sizes, max_sequences=max_sequences, device="cpu")
        self.caches = [
            KVCache.paged(num_pages, page_size, 1, 1),
            KVCache.paged(num_pages, page_size, 1, 1, dtype=torch.float8_e4m3fn),
            KVCache(max_sequences, max_length, 1, 1),
        ]
        self.lists, self.rows, self.last_token = {}, {}, 0

    def tables(self):
        index = self.pages.reserve(list(self.lists), 0)
        return dict(zip(self.lists, index.page_table.tolist(), strict=True)), index.rows.tolist()

    def users(self):
        return Counter(page for table in self.tables()[0].values() for page in table if page >= 0)

    def pages_needed(self, ids, counts):
        size, tables, users, needed = self.pages.page_size, self.tables()[0], self.users(), 0
        for id, count in zip(ids, counts, strict=True):
            length = len(self.lists.get(id, []))
            needed += -(-(length + count) // size) - -(-length // size)
            if count and length % size and users[tail := tables[id][length // size]] > 1:
                users[tail] -= 1
                needed += 1
        return needed

    def reserve(self, ids, counts, packed):
        lengths = [len(self.lists.get(id, [])) for id in ids]
        if max(map(sum, zip(lengths, counts, strict=True))) > self.pages.max_length:
            return self.refuse(ValueError, self.pages.reserve, ids, counts)
        crowded = len({*self.lists, *ids}) > self.pages.max_sequences
        if crowded or self.pages_needed(ids, counts) > self.pages.free_pages:
            return self.refuse(CacheFullError, self.pages.reserve, ids, counts)

        index = self.pages.reserve(ids, counts, packed=packed, batch_size=4)
        live, tokens, positions = index.positions >= 0, [], []
        for id, length, count in zip(ids, lengths, counts, strict=True):
            new = list(range(self.last_token + 1, self.last_token + 1 + count))
            self.lists.setdefault(id, []).extend(new)
            self.last_token += count
            tokens += new
            positions += range(length, length + count)
        assert index.positions[live].tolist() == positions
        tables, users = self.tables()[0], self.users()
        for id, length, count in zip(ids, lengths, counts, strict=True):
            written = {tables[id][p // self.pages.page_size] for p in range(length, length + count)}
            assert all(users[page] == 1 for page in written)
        k = torch.zeros(live.shape).masked_scatter_(live, torch.tensor(tokens).float())
        for cache in self.caches:
            cache.write(k[..., None, None], -k[..., None, None], index)
        return "reserve"

    def fork(self, parent, child):
        partial = len(self.lists[parent]) % self.pages.page_size > 0
        if len(self.lists) == self.pages.max_sequences or partial > self.pages.free_pages:
            return self.refuse(CacheFullError, self.pages.fork, parent, child, self.caches)
        free = self.pages.free_pages
        self.pages.fork(parent, child, self.caches)
        assert self.pages.free_pages == free - partial
        self.lists[child] = list(self.lists[parent])
        return "fork"

    def refuse(self, error, call, *arguments):
        before = self.tables()
        with pytest.raises(error):
            call(*arguments)
        assert self.tables() == before
        return error

    def check(self):
        size, (tables, rows) = self.pages.page_size, self.tables()
        assert self.pages.ids == list(self.lists)
        assert self.pages.free_pages == self.pages.num_pages - len(self.users())
        assert len(set(rows)) == len(rows)
        plain, fp8, unpaged = self.caches
        for (id, tokens), row in zip(self.lists.items(), rows, strict=True):
            assert self.pages.length(id) == len(tokens)
            assert self.rows.setdefault(id, row) == row
            held = [page for page in tables[id] if page >= 0]
            assert len(held) == -(-len(tokens) // size)
            for found in (
                plain.keys[held],
                -plain.values[held],
                (fp8.keys.float()[..., 0] * fp8.key_scales).round()[held],
                unpaged.keys[row],
            ):
                assert found.flatten()[: len(tokens)].tolist() == tokens


class Operations(RuleBasedStateMachine):
    outcomes: ClassVar[set] = set()

    @initialize(num_pages=st.integers(12, 22), page_size=st.sampled_from([4, 3, 1]))
    def start(self, num_pages, page_size):
        self.model = Model(num_pages, page_size, 18, max_sequences=5)

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.model.lists)))

    @rule(
        counts=st.dictionaries(
            st.integers(0, 6), st.sampled_from([1, 0, 2, 9]), min_size=1, max_size=3
        ),
        packed=st.booleans(),
    )
    def reserve(self, counts, packed):
        self.outcomes.add(self.model.reserve(list(counts), list(counts.values()), packed))

    @precondition(lambda self: self.model.lists)
    @rule(data=st.data())
    def fork(self, data):
        child = data.draw(st.sampled_from([n for n in range(7) if n not in self.model.lists]))
        self.outcomes.add(self.model.fork(self.pick(data), child))

    @precondition(lambda self: self.model.lists)
    @rule(data=st.data())
    def truncate(self, data):
        id = self.pick(data)
        length = data.draw(st.integers(0, len(self.model.lists[id])))
        self.model.pages.truncate(id, length)
        del self.model.lists[id][length:]
        self.outcomes.add("truncate")

    @precondition(lambda self: self.model.lists)
    @rule(data=st.data())
    def free(self, data):
        id = self.pick(data)
        self.model.pages.free(id)
        del self.model.lists[id], self.model.rows[id]
        self.outcomes.add("free")

    @invariant()
    def matches_the_lists(self):
        self.model.check()

    def teardown(self):
        if model := getattr(self, "model", None):
            for id in model.pages.ids:
                model.pages.free(id)
            assert model.pages.free_pages == model.pages.num_pages


def test_random_operations_against_lists():
    run_state_machine_as_test(
        Operations, settings=settings(max_examples=25, stateful_step_count=80)
    )
    assert Operations.outcomes >= {"reserve", "fork", "truncate", "free", CacheFullError}


def test_the_last_holder_of_a_page_keeps_it():
    model = Model(2, 4, 8, max_sequences=2)
    model.reserve(["a"], [4], packed=False)
    model.fork("a", "b")
    for id in "ab":
        model.pages.truncate(id, 2)
        del model.lists[id][2:]
    assert model.reserve(["a", "b"], [1, 1], packed=False) == "reserve"  # with one free page
    model.check()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_allocator_is_copied_with_its_caches(clone):
    model = Model(4, 4, 8, max_sequences=2)
    model.reserve(["a"], [4], packed=False)
    model.fork("a", "b")
    with pytest.raises(TypeError, match="only with its caches"):
        copy.deepcopy(model.pages)
    model.caches, model.pages = clone((model.caches, model.pages))
    model.pages.truncate("b", 2)
    del model.lists["b"][2:]
    model.reserve(["b"], [1], packed=False)
    model.check()


def test_an_idle_step_has_a_busy_ones_shape():
    assert PageAllocator(4, 4, 8).reserve([], 2, batch_size=3).positions.shape == (3, 2)


def as_lists(index):
    """Without the stamps, which are random."""
    fields = vars(index) | {"stamps": None}
    return {name: x.tolist() for name, x in fields.items() if x is not None}


def test_padding_keeps_shapes_fixed():
    pages = PageAllocator(8, 2, 5, device=DEVICE)
    assert as_lists(pages.reserve(["ab"], 3, batch_size=2, length=4)) == {
        "positions": [[0, 1, 2, -1], [-1] * 4],
        "rows": [0, -1],
        "page_table": [[0, 1, -1], [-1] * 3],
    }
    index = pages.reserve([7, "ab"], np.array([1, 2]), batch_size=3, length=4, packed=True)
    assert as_lists(index) == {
        "positions": [[0, 3, 4, -1]],
        "rows": [1, 0, -1],
        "page_table": [[2, -1, -1], [0, 1, 3], [-1] * 3],
        "cu_seqlens": [0, 1, 3, 3],
    }


@pytest.mark.parametrize("packed", [False, True])
def test_out_is_filled_in_place(packed):
    pages, twin = (PageAllocator(8, 2, 6, device=DEVICE) for _ in range(2))
    shape = {"batch_size": 3, "length": 5, "packed": packed}
    with torch.inference_mode():
        out = pages.reserve([], [], **shape)
    assert (out.positions < 0).all()
    for ids, counts in [([1, 2], [3, 2]), ([2], [1])]:
        assert pages.reserve(ids, counts, out=out) is out
        assert as_lists(out) == as_lists(twin.reserve(ids, counts, **shape))
    assert out.stamps[0].all()  # the second call goes on from the first


def index_of(batch_size, length, width):
    zeros = torch.zeros(batch_size, dtype=torch.int64)[:, None]
    positions, table, stamps = (zeros.repeat(1, size) for size in (length, width, 2))
    return CacheIndex(positions, zeros[:, 0], page_table=table, stamps=stamps)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.reserve("ab", 1), TypeError, "a list of ids"),
        (lambda p: p.reserve(list(torch.arange(1)), 1), TypeError, "can't be a tensor"),
        (lambda p: p.fork("a", torch.tensor(1), []), TypeError, "can't be a tensor"),
        (lambda p: p.reserve([1], {1: 2}), TypeError, "a list in ids' order"),
        (lambda p: p.reserve(["b"], 1, packed="no"), TypeError, "packed must be a bool"),
        (lambda p: p.reserve(["b", "b"], 1), ValueError, "distinct"),
        (lambda p: p.reserve(["b"], [1, 1]), ValueError, "one int or 1 like ids"),
        (lambda p: p.reserve(["b", "a"], [1, -1]), ValueError, "at least 0"),
        (lambda p: p.reserve(["b"], 1.0), TypeError, "must be an int"),
        (lambda p: p.reserve(["b", "a"], [1, 10**12]), ValueError, "max_length is 8"),
        (lambda p: p.reserve(["b", "a"], [7, 2]), CacheFullError, "3 more pages, but 2 of 3"),
        (lambda p: p.reserve(["b", "c"], 0), CacheFullError, "max_sequences is 2"),
        (lambda p: p.reserve(["a", "b"], 1, batch_size=1), ValueError, "must be at least 2"),
        (lambda p: p.reserve(["b"], 3, length=2), ValueError, "length must be at least 3"),
        (lambda p: p.reserve(["b"], 3, out=index_of(1, 2, 2)), ValueError, "out's length"),
        (lambda p: p.reserve(["b"], 1, out=index_of(1, 1, 3)), ValueError, "out must have"),
        (lambda p: p.reserve(["b"], 1, out=index_of(1, 1, 2), packed=True), ValueError, "out must"),
        (lambda p: p.reserve(["b"], 1, out=torch.ones(1)), TypeError, "out must be a CacheIndex"),
        (lambda p: p.truncate("a", 4), ValueError, "length must be at most 3"),
        (lambda p: p.truncate("a", -1), ValueError, "at least 0"),
        (lambda p: p.free("b"), KeyError, "no sequence 'b'"),
        (lambda p: p.fork("a", "a", []), ValueError, "already exists"),
        (lambda p: p.fork("a", "b", []), ValueError, "caches is empty"),
        (lambda p: p.fork("a", "b", [None]), TypeError, "must hold KVCaches"),
        (lambda p: p.fork("a", "b", KVCache.paged(3, 2, 1, 1)), ValueError, "3 pages of 4"),
        (lambda p: p.fork("a", "b", KVCache(1, 8, 1, 1)), ValueError, "max_sequences=2 rows"),
    ],
)
def test_an_error_changes_nothing(call, error, message):
    pages = PageAllocator(3, 4, 8, max_sequences=2)
    pages.reserve(["a"], 3)
    with pytest.raises(error, match=message):
        call(pages)
    assert (pages.ids, pages.length("a"), pages.free_pages) == (["a"], 3, 2)


def test_many_forks_take_no_page_until_they_write():
    cache, state = KVCache.paged(9, 4, 1, 8), StateCache(5, 1, 8, 8)
    pages, tokens = PageAllocator(9, 4, 16, max_sequences=5), torch.randn(3, 2, 7, 1, 8)
    index = pages.reserve(["a", "b"], 6)
    for layer in cache, state:
        layer(*tokens[:, :, :6], index)
    for pairs, error in (
        ([("a", 1), ("b", 1)], ValueError),
        ([("a", n) for n in range(4)], CacheFullError),
    ):
        with pytest.raises(error):
            pages.fork_many(pairs, [cache, state])
    pages.fork_many([("a", 1), ("b", 2), ("a", 3)], [cache, state])
    assert (pages.ids, pages.free_pages) == (["a", "b", 1, 2, 3], 5)
    assert [pages.pages_needed(pages.ids, count) for count in (0, 1, 3)] == [0, 3, 8]
    index, last = pages.reserve(pages.ids, 1), tokens[:, [0, 1, 0, 1, 0], 6:]
    assert pages.free_pages == 2
    for layer in cache, state:
        out = layer(*last, index)
        torch.testing.assert_close(out[2:], out[[0, 1, 0]])


def test_pages_that_have_left_a_window_are_released():
    cache, whole = KVCache.paged(3, 2, 1, 8, window=3), KVCache(1, 20, 1, 8, window=3)
    pages, tokens = PageAllocator(3, 2, 20), torch.randn(3, 1, 20, 1, 8)
    expected = whole(*tokens, torch.arange(20))
    for position in range(19):
        out = cache(*tokens[:, :, position, None], pages.reserve(["a"], 1))
        torch.testing.assert_close(out[:, 0], expected[:, position])
        pages.release_before("a", max(position - 1, 0))
    pages.fork("a", "b", cache)
    pages.free("a")
    with pytest.raises(ValueError, match="released its pages before position 16"):
        pages.truncate("b", 15)
    out = cache(*tokens[:, :, 19:], pages.reserve(["b"], 1))
    torch.testing.assert_close(out, expected[:, 19:])
    pages.truncate("b", 16)
    with pytest.raises(IndexError):
        cache(*tokens[:, :, 16:17], pages.reserve(["b"], 1))
    pages.truncate("b", 0)
    assert pages.free_pages == 3
    cache(*tokens[:, :, :6], pages.reserve(["b"], 6))
    pages.free("b")
    assert pages.free_pages == 3
