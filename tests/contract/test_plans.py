"""A launch plan does what its function would have done, on whatever tensors come next."""

import ctypes
import inspect
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from safeops import (
    CacheIndex,
    KVCache,
    PageAllocator,
    StateCache,
    _plans,
    linear_attention,
    screen_index,
)
from safeops._compat import dispatch
from safeops.nn import GatedDeltaNet
from safeops_kernels.common import launch
from tests.helpers import randn


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


class Add:
    """Stands for a kernel and its binary, which takes addresses: out = pair.a + pair.b."""

    metadata = SimpleNamespace(global_scratch_size=0)
    signature = inspect.signature(lambda pair, out, SIZE=4: None)

    def __getitem__(self, grid):
        def run(pair, out, SIZE=4, **options):
            a, b, sums = (
                (ctypes.c_float * SIZE).from_address(x if isinstance(x, int) else x.data_ptr())
                for x in (*pair, out)
            )
            sums[:] = [x + y for x, y in zip(a, b, strict=True)]
            return self

        return run


add = launch.entry_point(Add())


@pytest.fixture
def counted(monkeypatch):
    """Makes a planned function that runs on the CPU, and a list of the times that its body ran."""
    monkeypatch.setattr(dispatch, "current_stream", lambda x: 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def make(body):
        runs = []
        return _plans.planned(lambda *given: (runs.append(1), body(*given))[1]), runs

    return make


def twice(pair, *_):
    """With a temporary, and views of it and of an argument."""
    sums, out = pair.a.new_empty(2, 4), pair.a.new_empty(4)
    add[(1,)](pair, sums[1], num_warps=1)
    add[(1,)](Pair(sums[1], pair.b[4:]), out=out)
    return out


def assert_twice(function, pair=None):
    pair = pair or Pair(torch.randn(8), torch.randn(8))
    assert torch.equal(function(pair), pair.a[:4] + pair.b[:4] + pair.b[4:8])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_follows_new_addresses_and_makes_new_results(counted, mode):
    function, runs = counted(lambda pair: (twice(pair), None, twice(pair)))
    with mode():
        pairs = [Pair(torch.randn(8), torch.randn(8)) for _ in range(5)]
        results = [function(pair) for pair in pairs]
    for (a, b), (first, none, second) in zip(pairs, results, strict=True):
        assert none is None
        assert first.tolist() == second.tolist() == (a[:4] + b[:4] + b[4:]).tolist()
        assert first.data_ptr() != second.data_ptr()
    assert len(runs) == 2


def test_arguments_that_were_one_tensor_need_not_stay_so(counted):
    function, runs = counted(twice)
    for _ in range(3):
        assert_twice(function, Pair(*[torch.randn(8)] * 2))
    for _ in range(3):
        assert_twice(function)
    assert len(runs) == 4


OTHERS = {
    "shape": lambda: (Pair(torch.randn(12), torch.randn(8)), 1),
    "strides": lambda: (Pair(torch.randn(16)[::2], torch.randn(8)), 1),
    "alignment": lambda: (Pair(torch.randn(9)[1:], torch.randn(8)), 1),
    "dtype": lambda: (Pair(torch.randn(8).view(torch.int32), torch.randn(8)), 1),
    "gradient": lambda: (Pair(torch.randn(8).requires_grad_(), torch.randn(8)), 1),
    "negated": lambda: (Pair(torch.randn(8), torch.randn(8)._neg_view()), 1),
    "constant": lambda: (Pair(torch.randn(8), torch.randn(8)), 2),
    "constant's type": lambda: (Pair(torch.randn(8), torch.randn(8)), True),
    "unhashable": lambda: (Pair(torch.randn(8), torch.randn(8)), {}),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_other_arguments_dont_get_the_plan(counted, other):
    function, runs = counted(twice)
    for _ in range(3):
        function(Pair(torch.randn(8), torch.randn(8)), 1)
    function(*other())
    assert len(runs) == 3


MODES = {
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "function mode": lambda: torch.device("cpu"),
    "profiler": torch.autograd.profiler.profile,
    "forward-mode AD": torch.autograd.forward_ad.dual_level,
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_other_modes_dont_get_the_plan(counted, mode):
    function, runs = counted(twice)
    for _ in range(3):
        assert_twice(function)
    with mode():
        assert_twice(function)
    assert len(runs) == 3


CONSTANT = torch.zeros(4)
UNREPEATABLE = {
    "writes": lambda pair, out: out.add_(0),
    "assigns": lambda pair, out: out.__setitem__(slice(0), 0),
    "reads a value": lambda pair, out: out[0].item(),
    "reads an address": lambda pair, out: out.data_ptr(),
    "copies": lambda pair, out: pair.a[::2].contiguous(),
    "converts": lambda pair, out: pair.a.to(torch.float64),
    "fills": lambda pair, out: out.new_zeros(1),
    "uses another tensor": lambda pair, out: add[(1,)](Pair(out, CONSTANT), out),
    "launches unmarked": lambda pair, out: Add()[(1,)](pair, out.new_empty(4)),
    "says so": lambda pair, out: _plans.forgo_plan(),
    "would hold more": lambda pair, out: [len(out.new_empty(_plans.MAX_EXTRA)) for _ in range(2)],
}


@pytest.mark.parametrize("also", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_a_function_that_does_more_runs_every_time(counted, also):
    function, runs = counted(lambda pair: (out := twice(pair), also(pair, out))[0])
    for _ in range(4):
        assert_twice(function)
    assert len(runs) == 4


def test_a_large_temporary_is_no_obstacle(counted):
    function, runs = counted(lambda pair: (pair.a.new_empty(_plans.MAX_EXTRA), twice(pair))[1])
    for _ in range(4):
        assert_twice(function)
    assert len(runs) == 2


def test_a_function_that_returns_a_view_runs_every_time(counted):
    function, runs = counted(lambda pair: twice(pair)[:])
    for _ in range(4):
        assert_twice(function)
    assert len(runs) == 4


def test_nothing_is_recorded_where_torch_function_modes_are_off(counted):
    function, runs = counted(lambda pair: twice(pair).add_(0))
    with torch._C.DisableTorchFunction():
        for _ in range(4):
            assert_twice(function)
    assert len(runs) == 4


def test_a_planned_function_inside_another_is_part_of_its_plan(counted):
    inner, _ = counted(twice)
    outer, runs = counted(lambda pair: launch.is_aligned(pair.a) and inner(pair))
    for _ in range(4):
        assert_twice(outer)
    assert len(runs) == 2


def test_a_plan_checks_its_conditions_again_and_notes_its_writes(counted):
    def body(pair):
        _plans.note_writes([pair.b])
        return twice(pair) if _plans.holds(lambda a: bool(a[0] > 0), pair.a) else None

    function, runs = counted(body)
    a, b = torch.ones(8), torch.randn(8)
    assert [function(Pair(x, b)) is None for x in (a, a, a, -a, a)] == [0, 0, 0, 1, 0]
    assert (len(runs), b._version) == (3, 5)


def test_an_abandoned_recording_holds_no_temporary(counted):
    def body(pair):
        pair.a.add_(0)
        alive.append(weakref.ref(twice(pair))() is not None)

    function, alive = counted(body)[0], []
    for _ in range(3):
        function(Pair(torch.randn(8), torch.randn(8)))
    assert alive == [False] * 3


def test_a_recording_holds_no_temporary(counted):
    def body(pair):
        alive.append(weakref.ref(twice(pair))() is not None)

    function, alive = counted(body)[0], []
    for _ in range(2):
        function(Pair(torch.randn(8), torch.randn(8)))
    assert alive == [False] * 2


@pytest.mark.parametrize(
    "make", [lambda: KVCache(1, 4, 1, 8), lambda: StateCache(1, 1, 8, 8, conv_dim=2, conv_size=2)]
)
def test_a_plan_takes_every_buffer_by_name_whatever_order_a_migration_left(make):
    cache = make()
    parts = [id(x) for x in cache._plan_parts()]
    assert {id(x) for x in cache.buffers()} <= set(parts)
    cache._buffers = dict(reversed(cache._buffers.items()))
    assert [id(x) for x in cache._plan_parts()] == parts


def test_plans_are_bounded(counted, monkeypatch):
    monkeypatch.setattr(_plans, "MAX_KEYS", 3)
    monkeypatch.setattr(_plans, "MAX_SHAPES", 2)
    function, _ = counted(twice)
    for size in range(8, 40):
        function(Pair(torch.randn(size), torch.randn(size)), size // 4)
        assert sum(map(len, _plans._entries.values())) <= 6


def decode_steps(dtype):
    """Every kind of cache and recurrence, at the same shapes for several steps."""
    torch.manual_seed(0)
    options, results = {"dtype": dtype, "device": "cuda"}, []
    pages = PageAllocator(64, 16, 512, max_sequences=2, device="cuda")
    caches = [
        KVCache(2, 512, 2, 64, **options),
        KVCache(2, 8, 2, 64, window=4, ring=True, **options),
        KVCache.paged(64, 16, 2, 64, **options),
    ]
    cache, state = StateCache(2, 2, 64, 64, conv_dim=128, conv_size=4, device="cuda"), None
    for step in range(6):
        index, refused = screen_index(pages.reserve([0, 1], 1), [*caches, cache])
        q, k, v = (
            [randn(2, 1, 2, 64, dtype=dtype)] * 3 if step < 2 else randn(3, 2, 1, 2, 64).to(dtype)
        )
        gates = {"log_decay": -randn(2, 1, 2).abs(), "beta": randn(2, 1, 2).sigmoid()}
        results += [refused, cache(q, k, v, index, qk_l2norm=True, **gates)]
        results += [cache.convolve(q.flatten(2), randn(128, 4), index)]
        results += [kv(q, k, v, index) for kv in caches]
        results += [caches[0].attend(q, CacheIndex(index.positions))]
        out, state = linear_attention(
            q, k, v, initial_state=state, output_final_state=True, qk_l2norm=True, **gates
        )
        results += [out, state]

        long = [randn(2, 200, 2, 64, dtype=dtype).requires_grad_() for _ in range(3)]
        for extra in {}, {"log_decay": -randn(2).abs()}, {"beta": randn(2, 200, 2).sigmoid()}:
            out, _ = linear_attention(*long, qk_l2norm=True, **extra)
            results += [out, *torch.autograd.grad(out, long, out)]
    return results


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernels_give_the_same_bits_from_a_plan(dtype, monkeypatch):
    planned = decode_steps(dtype)
    repeated = {k[0].__name__ for k, found in _plans._entries.items() if any(x.plan for x in found)}
    assert repeated >= {"_attend", "_recur", "_convolve", "kv_refusals", "state_refusals", "attend"}
    monkeypatch.setattr(dispatch, "current_stream", lambda x: None)
    for result, expected in zip(planned, decode_steps(dtype), strict=True):
        assert torch.equal(result, expected)


@pytest.mark.cuda
@pytest.mark.parametrize(("length", "packed"), [(300, True), (6000, False)])
def test_so_does_a_layer_in_training(length, packed, monkeypatch):
    def train():
        torch.manual_seed(0)
        layer = GatedDeltaNet(256, 2, num_value_heads=4, device="cuda", dtype=torch.bfloat16)
        for step in range(4):
            x = randn(1, length, 256, dtype=torch.bfloat16).requires_grad_()
            offsets = torch.tensor([0, 50 * step, length - step], device="cuda")
            y = layer(x, cu_seqlens=offsets if packed else None)
            yield from (y, *torch.autograd.grad(y, [x, *layer.parameters()], y))

    planned = list(train())
    repeated = {k[0].__name__ for k, found in _plans._entries.items() if any(x.plan for x in found)}
    assert packed or repeated >= {"_forward", "_backward", "backward", "_rule_gradients"}
    monkeypatch.setattr(dispatch, "current_stream", lambda x: None)
    assert all(map(torch.equal, planned, train()))


@pytest.mark.cuda
def test_a_planned_call_still_reads_a_view_of_the_cache_before_it_writes():
    cache, positions = KVCache(2, 4, 1, 64, device="cuda"), torch.arange(4, device="cuda")
    rows = torch.tensor([1, 0], device="cuda")
    for _ in range(3):
        q, k, v = (randn(2, 4, 1, 64) for _ in range(3))
        cache(q, k, v, CacheIndex(positions, rows))
    cache(q, cache.keys, cache.values, CacheIndex(positions, rows))
    assert torch.equal(cache.keys, k)
    assert torch.equal(cache.values, v)
