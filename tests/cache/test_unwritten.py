"""With an index made by hand, a sequence still reads only what it wrote."""

from dataclasses import replace

import pytest
import torch

from safeops import CacheIndex, KVCache, StateCache
from tests.cache.mirror import Mirror, assert_refused, span
from tests.helpers import short_id

KINDS = [{}, {"window": 3}, {"window": 3, "ring": 64}, {"page_size": 4}]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=short_id)
UNWRITTEN = "needed .*written"


def assert_step_refused(mirror, sequences, rows=None, message=UNWRITTEN):
    index = mirror.index(sequences, rows)
    qkv = mirror.qkv(*index.positions.shape)
    assert_refused(mirror.cache, lambda: mirror.cache(*qkv, index), message)


@each_kind
def test_a_left_padded_prompt_numbered_by_arange(path, kind):
    assert_step_refused(Mirror(1, 16, **kind, **path), [span(2, 3, left=2)])


@each_kind
@pytest.mark.parametrize("resumed", [0, 1], ids=["restart", "rollback"])
def test_going_back_ends_the_history_there(path, kind, resumed):
    mirror = Mirror(1, 16, **kind, **path).fill(12)
    mirror.step([span(resumed, 2)])
    for position in (resumed + 3, 5):
        assert_step_refused(mirror, [[position]])
    mirror.step([span(resumed + 2, 7)])


@each_kind
def test_attend_sees_only_what_was_written(path, kind):
    mirror = Mirror(1, 16, **kind, **path).fill(12).fill(6)
    q, cache = mirror.qkv(1, 2)[0], mirror.cache
    assert_refused(cache, lambda: cache.attend(q, mirror.index([[5, 6]])), UNWRITTEN)
    assert cache.attend(q, mirror.index([[4, 5]])).isfinite().all()


@pytest.mark.parametrize("ring", [None, 64])
def test_a_window_of_1_may_skip_but_not_look_back_at_the_gap(path, ring):
    mirror = Mirror(1, 16, window=1, ring=ring, **path).fill(12).fill(2)
    mirror.step([span(6, 2)])
    q, cache = mirror.qkv(1, 1)[0], mirror.cache
    assert_refused(cache, lambda: cache.attend(q, mirror.index([[5]])), UNWRITTEN)
    mirror.step([[8]])
    assert cache.attend(q, mirror.index([[6]])).isfinite().all()


@pytest.mark.parametrize("length", [1, 2])
def test_pages_that_another_sequence_filled(path, length):
    mirror = Mirror(2, 16, page_size=4, **path).fill(12)
    own = mirror.table[0].clone()
    for column in range(3):
        mirror.table[0] = own
        mirror.table[0, column] = mirror.table[1, column]
        assert_step_refused(mirror, [span(12, length)])


def test_a_full_page_skipped_after_a_restart(path):
    mirror = Mirror(1, 16, page_size=4, **path).fill(12).fill(4)
    assert_step_refused(mirror, [[8]])


def test_a_broken_chain_far_along_the_table(path):
    mirror = Mirror(1, 600, 1, page_size=1, **path).fill(590)
    mirror.step([[590]])
    mirror.step([[300]])
    assert_step_refused(mirror, [[591]])


@pytest.mark.parametrize("column", [0, 39, 40, 139])
def test_a_lone_attend_checks_each_page_whichever_split_reads_it(path, column):
    mirror = Mirror(2, 560, 1, page_size=4, **path).fill(560)
    mirror.table[0, column] = mirror.table[1, column]
    q, index, results = mirror.qkv(1, 1)[0], mirror.index([[559]]), []
    assert_refused(mirror.cache, lambda: results.append(mirror.cache.attend(q, index)), UNWRITTEN)
    assert all(out.isnan().all() for out in results)


def test_a_page_that_is_moved_stays_in_its_chain(path):
    mirror = Mirror(1, 16, page_size=4, **path).fill(10)
    mirror.cache.copy_rows(mirror.table[0, 1], mirror.table[0, 3])
    mirror.table[0, [1, 3]] = mirror.table[0, [3, 1]]
    mirror.step([span(10, 4)])


@pytest.mark.parametrize("length", [1, 2])
def test_a_page_to_write_that_is_in_its_own_history(path, length):
    mirror = Mirror(1, 16, page_size=4, **path).fill(8)
    mirror.table[0, 2] = mirror.table[0, 0]
    assert_step_refused(mirror, [span(8, length)], message="pages of its own")


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("stamped", [False, True])
def test_a_shared_page_that_the_same_call_overwrites(path, length, stamped):
    mirror = Mirror(2, 16, page_size=4, **path).fill(4)
    mirror.table[1, 0] = mirror.table[0, 0]
    index, results = mirror.index([span(1, length), span(4, length)]), []
    index = replace(index, stamps=mirror.tensor([[0, 2**32], [0, 2**33]]) if stamped else None)
    with pytest.raises(IndexError, match=r"sequence 1 needed .*another sequence writes"):
        results.append(mirror.cache(*mirror.qkv(2, length), index)), mirror.cache.check()
    assert all(out[1].isnan().all() and out[0].isfinite().all() for out in results)


@pytest.mark.parametrize("kind", KINDS[:3], ids=short_id)
def test_a_partial_copy_ends_the_history(path, kind):
    mirror = Mirror(2, 16, **kind, **path).fill(12)
    mirror.cache.copy_rows([0, 0], [0, 1], length=5)
    mirror.keys[1], mirror.values[1] = mirror.keys[0], mirror.values[0]
    assert_step_refused(mirror, [[6]], [1])
    mirror.step([[12], [5]])


@pytest.mark.parametrize("make", [KVCache, StateCache])
def test_stamps_by_hand_tell_a_new_request_from_a_rollback(path, make):
    cache = make(1, 16, 1, 16, **path) if make is KVCache else make(1, 1, 16, 16, **path)

    def feed(request, start, count):
        index = CacheIndex(torch.arange(start, start + count, device=path["device"]))
        stamps = torch.full((1, 2), request << 32, device=path["device"])
        x = torch.ones(1, count, 1, 16, device=path["device"])
        return cache(x, x, x, replace(index, stamps=stamps))

    feed(1, 0, 2), feed(1, 2, 1), cache.check()
    assert_refused(cache, lambda: feed(2, 3, 1), UNWRITTEN)
    feed(2, 0, 3), feed(2, 3, 1), cache.check()
