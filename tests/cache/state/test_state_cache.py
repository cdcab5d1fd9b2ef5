import copy
import pickle
import re
from itertools import accumulate

import pytest
import torch

from safeops import CacheIndex, KVCache, PageAllocator, StateCache
from safeops.cache import screen_index
from tests.cache.mirror import for_random_sessions
from tests.cache.state.streams import VARIANTS, Model, integers, joined, piece, stacked
from tests.helpers import DEVICE, assert_near, needs_triton, randn, short_id, spy


@pytest.fixture(params=["torch_host", "torch_device", pytest.param("kernels", marks=needs_triton)])
def backend(request, monkeypatch):
    """Puts a cache on each of the three back ends."""
    on_host = request.param == "torch_host"
    monkeypatch.setattr("safeops.cache.backends.raises_at_once", lambda device: on_host)
    return "triton" if request.param == "kernels" else "torch"


def check(model, cache, batch, rows=None, cu_seqlens=None):
    for result, name in zip(model.run(cache, batch, rows, cu_seqlens), ("out", "y"), strict=True):
        assert result.dtype == model.dtype
        assert_near(result, batch[name], name=name)
        assert not result[batch["positions"] < 0].any()
    cache.check()


@pytest.mark.quick_cases("torch_*-delta", "torch_*-normalize")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("packed", [False, True])
def test_random_calls_equal_whole_sequences(backend, variant, packed):
    """Padding on both sides, idle sequences, rows in any order, and rows that start again."""

    @for_random_sessions(backend)
    def session(rng):
        model = Model(variant)
        cache = model.make_cache(4, backend)
        streams, done = [model.stream(100) for _ in range(4)], [0] * 4
        for length in (20, 1, 1, 3, 9, 1, 8, 2):
            rows, pieces = rng.sample(range(4), 3), []
            for row in rows:
                count = rng.choice([length, rng.randint(0, length)])
                if rng.randrange(7) == 6:
                    streams[row], done[row] = model.stream(100), 0
                left = rng.randint(0, length - count)
                right = rng.randint(0, 1) if packed else length - count - left
                pieces.append(piece(streams[row], done[row], done[row] + count, left, right))
                done[row] += count
            if packed:
                offsets = list(accumulate((len(x["q"]) for x in pieces), initial=0))
                check(model, cache, joined(*pieces, piece(streams[0], 0, 0, 2)), rows, offsets)
            else:
                check(model, cache, stacked(*pieces), rows)

    session()


@pytest.mark.quick_cases("torch_*", "kernels-dtype=*")
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16, "variant": "decay"},
        {"variant": "kda", "dtype": torch.bfloat16},
        {"variant": "gla", "dtype": torch.float16},
        {"variant": "normalize", "key_dim": 100, "value_dim": 70, "heads": 1},  # several blocks
        {"variant": "normalize", "key_dim": 128, "value_dim": 128, "heads": 4},
        {"key_dim": 3, "value_dim": 1, "conv_size": 1},
        {"conv_dim": 600, "conv_size": 7},
    ],
    ids=short_id,
)
def test_sizes_and_dtypes(backend, options):
    model = Model(**options)
    cache, stream = model.make_cache(2, backend), model.stream(50)
    for start, stop in (0, 2), (2, 3), (3, 47), (47, 50):
        check(model, cache, stacked(piece(stream, start, stop)), [1])
    assert cache.states[0].isnan().all()
    assert cache.next_positions.tolist() == [0, 50]


@pytest.mark.thorough
@needs_triton
def test_a_prefill_whose_time_is_cut_across_the_gpu():
    from safeops_kernels.linear import launch as passes

    model = Model("decay", heads=1)
    cache, stream = model.make_cache(2, "triton"), model.stream(2100)
    with spy(passes, "gather_states") as gathers:  # which only a split of time needs
        for start, stop in (0, 5), (5, 2099), (2099, 2100):
            check(model, cache, stacked(piece(stream, start, stop)), [1])
    assert gathers.call_count == 1


def test_a_cache_of_only_a_convolution(backend):
    model, positions = Model(), torch.arange(6, device=DEVICE)[None]
    cache = StateCache(1, 0, 0, 0, conv_dim=5, conv_size=4, device=DEVICE, backend=backend)
    batch = stacked(model.stream(6))
    for part in slice(0, 4), slice(4, 6):
        index, refused = screen_index(positions[:, part], [cache])
        assert not refused.any()
        assert_near(cache.convolve(batch["x"][:, part], model.weight, index), batch["y"][:, part])
    with pytest.raises(ValueError, match="only a convolution"):
        cache(batch["q"], batch["k"], batch["v"], positions)


def test_float64():
    model = Model(dtype=torch.float64)
    cache, stream = model.make_cache(1, "auto"), model.stream(5)
    for start, stop in (0, 4), (4, 5):
        check(model, cache, stacked(piece(stream, start, stop)))


def test_tokens_past_the_last_offset_are_padding(backend):
    model = Model()
    cache, stream = model.make_cache(1, backend), model.stream(6)
    batch = stacked(stream)
    for result, name in zip(model.run(cache, batch, None, [0, 4]), ("out", "y"), strict=True):
        assert_near(result[:, :4], batch[name][:, :4])
        assert not result[:, 4:].any()
    check(model, cache, stacked(piece(stream, 4, 6)))


def test_calls_with_no_token(backend):
    model = Model()
    cache, stream = model.make_cache(1, backend), model.stream(3)
    check(model, cache, stacked(piece(stream, 0, 2)))
    check(model, cache, stacked(piece(stream, 0, 0)))
    check(model, cache, stacked(piece(stream, 0, 0, 2)), [-1])
    check(model, cache, stacked(piece(stream, 0, 0, 2)), None, [0])
    check(model, cache, stacked(piece(stream, 2, 3)))


def test_a_snapshot_rolls_back(backend):
    model = Model()
    cache, stream = model.make_cache(2, backend), model.stream(9)
    check(model, cache, stacked(piece(stream, 0, 5)))
    cache.copy_rows(0, 1)
    model.run(cache, stacked(piece(model.stream(9), 5, 8)))
    cache.copy_rows([1, 0], [0, 1])
    assert cache.next_positions.tolist() == [5, 8]
    check(model, cache, stacked(piece(stream, 5, 9)))


def test_a_fork_copies_the_row():
    model, pages = Model(), PageAllocator(8, 4, 16, max_sequences=2, device=DEVICE)
    cache, stream = model.make_cache(2, "auto"), model.stream(7)
    check(model, cache, stacked(piece(stream, 0, 5)), pages.reserve(["a"], 5).rows.tolist())
    pages.fork("a", "b", [KVCache.paged(8, 4, 1, 8, device=DEVICE), cache])
    rest = piece(stream, 5, 7)
    check(model, cache, stacked(rest, rest), pages.reserve(["b", "a"], 2).rows.tolist())
    with pytest.raises(ValueError, match="max_sequences=2 rows, got 1"):
        pages.fork("a", "c", model.make_cache(1, "auto"))


def test_casts_and_copies_keep_the_state_exactly():
    model = Model()
    with torch.inference_mode():
        cache, stream = model.make_cache(1, "auto"), model.stream(6)
        check(model, cache, stacked(piece(stream, 0, 4)))
    assert not cache.state_dict()
    for other in copy.deepcopy(cache).bfloat16(), pickle.loads(pickle.dumps(cache)), cache.double():
        check(model, other, stacked(piece(stream, 4, 6)))


def test_autocast_narrows_the_tokens_and_not_the_state():
    model = Model("decay")
    cache, batch = model.make_cache(1, "auto"), stacked(model.stream(6))
    with torch.autocast(DEVICE, torch.bfloat16):
        out, y = model.run(cache, batch)
    assert (out.dtype, cache.states.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, batch["out"])
    assert_near(y, batch["y"], torch.float32)


@pytest.mark.parametrize("name", ["v", "beta", "x"])
def test_a_backward_pass_raises(name):
    model = Model()
    cache, batch = model.make_cache(1, "auto"), stacked(model.stream(2))
    batch[name].requires_grad_()
    loss = sum(x.sum() for x in model.run(cache, batch))
    assert not cache.states.requires_grad
    with pytest.raises(RuntimeError, match="cache is for inference"):
        loss.backward()


def call(q=(1, 2, 1, 4), v=(1, 2, 2, 3), index=None, dtype=torch.float32, **options):
    cache = StateCache(1, 2, 4, 3, normalize="beta" in options, device=DEVICE)
    index = integers([0, 1]) if index is None else index
    cache(randn(*q, dtype=dtype), randn(*q, dtype=dtype), randn(*v, dtype=dtype), index, **options)


def convolve(x=(1, 2, 5), weight=(5, 4), conv_dim=5):
    cache = StateCache(1, 1, 1, 1, conv_dim=conv_dim, conv_size=conv_dim and 4, device=DEVICE)
    cache.convolve(randn(*x), randn(*weight), integers([0, 1]))


def paged_index():
    return CacheIndex(integers([0, 1]), page_table=integers([[0]]))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: StateCache(0, 1, 1, 1), ValueError, "batch_size must be at least 1"),
        (lambda: StateCache(1, 1, 1, 1, conv_dim=3), ValueError, "go together, got 3 and 0"),
        (lambda: StateCache(1, 1, 1, 1, conv_dim=3, conv_size=33), ValueError, "at most 32"),
        (lambda: StateCache(1, 1, 1, 1, dtype=torch.half), TypeError, "float32 or float64"),
        (lambda: StateCache(1, 1, 1, 1, normalize=1), TypeError, "normalize must be a bool"),
        (lambda: call(q=(1, 2, 1, 5)), ValueError, "key_dim=4"),
        (lambda: call(v=(1, 2, 1, 3)), ValueError, "num_value_heads=2"),
        (lambda: call(v=(1, 3, 2, 3)), ValueError, "pass x.transpose(1, 2)"),
        (lambda: call(q=(2, 2, 1, 4), v=(2, 2, 2, 3)), ValueError, "1 rows, got a batch of 2"),
        (lambda: call(dtype=torch.float64), TypeError, "made with dtype=torch.float64"),
        (lambda: call(beta=randn(1, 2, 2)), ValueError, "can't go with normalize"),
        (lambda: call(index=paged_index()), ValueError, "page_table and no rows"),
        (lambda: convolve(conv_dim=0), ValueError, "has no convolution"),
        (lambda: convolve(x=(1, 5, 2)), ValueError, "conv_dim=5], got [1, 5, 2]"),
        (lambda: convolve(weight=(5, 1, 4)), ValueError, "weight.squeeze(1)"),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attempt()
