"""A bad index changes nothing of its own sequence's, and on a GPU nothing of the others'."""

import pytest
import torch

from tests.cache.state.streams import Model, joined, piece, stacked
from tests.helpers import BACKENDS, DEVICE, assert_near

each_backend = pytest.mark.parametrize("backend", BACKENDS)

# Sequence 1's row, its positions in place of 4, 5, ..., and the complaint.
BAD = {
    "back": (1, lambda p: p - 1, "next position"),
    "ahead": (1, lambda p: p + 1, "next position"),
    "unused row": (2, lambda p: p, "next position"),
    "row": (3, lambda p: p, "a row from 0 to 2"),
    "negative row": (-1, lambda p: p, "a row from 0 to 2"),
    "huge": (1, lambda p: p + 2**32, "positions below"),
}


def prepare(backend, length, change, packed=False):
    model = Model()
    cache, streams = model.make_cache(3, backend), [model.stream(20) for _ in range(2)]
    model.run(cache, stacked(*(piece(x, 0, 4) for x in streams)))
    good, bad = (piece(x, 4, 4 + length, right=length > 1) for x in streams)
    bad["positions"][:length] = change(bad["positions"][:length])
    before = [x.clone() for x in cache.buffers()][:-1]
    return model, cache, (joined if packed else stacked)(good, bad), before


def unchanged(cache, before, rows):
    pairs = zip(cache.buffers(), before, strict=False)
    return all(torch.equal(a[rows].nan_to_num(7), b[rows].nan_to_num(7)) for a, b in pairs)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU can't raise at once")
@pytest.mark.parametrize("case", BAD)
@each_backend
def test_the_cpu_raises_before_it_writes(backend, case):
    row, change, message = BAD[case]
    model, cache, batch, before = prepare(backend, 2, change)
    with pytest.raises(IndexError, match=f"sequence 1 needed .*{message}"):
        model.run(cache, batch, [0, row])
    assert unchanged(cache, before, [0, 1, 2])


@pytest.mark.quick_cases("torch-*", "triton-*-back")
@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize(("length", "packed"), [(1, False), (9, False), (2, True)])
@each_backend
def test_the_gpu_drops_that_sequence_alone(backend, like_cuda, case, length, packed):
    row, change, message = BAD[case]
    model, cache, batch, before = prepare(backend, length, change, packed)
    results = model.run(cache, batch, [0, row], [0, 3, 6] if packed else None)
    for result, name in zip(results, ("out", "y"), strict=True):
        good, bad = result.flatten(0, 1).chunk(2)
        assert_near(good, batch[name].flatten(0, 1)[: len(good)])
        assert bad[:length].isnan().all()
        assert not bad[length:].any()
    assert unchanged(cache, before, [1, 2])
    with pytest.raises(IndexError, match=f"sequence 1 needed .*{message}"):
        cache.check()
    cache.check()


@pytest.mark.parametrize(
    ("rows", "offsets", "message"),
    [
        ([0, 0], None, "row of its own"),
        ([0, 0], [0, 3, 6], "its own"),
        (None, [0, 7, 6], "offsets"),
    ],
)
@each_backend
def test_the_gpu_drops_all_that_a_fault_involves(backend, like_cuda, rows, offsets, message):
    model, cache, batch, before = prepare(backend, 2, lambda p: p, packed=offsets is not None)
    for result in model.run(cache, batch, rows, offsets):
        assert result[batch["positions"] >= 0].isnan().all()
    assert unchanged(cache, before, [0, 1, 2])
    with pytest.raises(IndexError, match=message):
        cache.check()


def test_a_bad_copy_copies_nothing(like_cuda):
    _, cache, _, before = prepare("torch", 1, lambda p: p)
    cache.copy_rows([0, 1], [2, 2])
    assert unchanged(cache, before, [0, 1, 2])
    with pytest.raises(IndexError, match="distinct targets"):
        cache.check()
