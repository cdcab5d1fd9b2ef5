"""A launcher's plan does what the launcher would have done, on whatever tensors come next."""

import ctypes
import inspect
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from safeops import CacheIndex, KVCache, PageAllocator, StateCache, linear_attention, screen_index
from tests.helpers import randn

launch = pytest.importorskip("safeops_kernels.common.launch")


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
    """Makes a launcher that runs on the CPU, and has a list of the times that its body ran."""
    monkeypatch.setattr(launch, "_current_stream", lambda like: 0)

    def make(body):
        runs = []
        return launch.launcher(lambda *arguments: runs.append(body(*arguments))), runs

    return make


def twice(pair, out):
    """With a temporary, and views of it and of an argument."""
    sums = out.new_empty(2, 4)
    add[(1,)](pair, sums[1], num_warps=1)
    add[(1,)](Pair(sums[1], pair.b[4:]), out=out)


def assert_twice(function, pair):
    out = torch.empty(4)
    function(pair, out)
    assert torch.equal(out, pair.a[:4] + pair.b[:4] + pair.b[4:8])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_follows_new_addresses_even_if_the_first_arguments_were_one_tensor(counted, mode):
    function, runs = counted(twice)
    with mode():
        for pair in [Pair(*[torch.randn(8)] * 2)] * 2 + [
            Pair(*torch.randn(2, 8)) for _ in range(3)
        ]:
            assert_twice(function, pair)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "other",
    [lambda: torch.randn(12), lambda: torch.randn(9)[1:], lambda: torch.randn(8).view(torch.int32)],
    ids=["shape", "alignment", "dtype"],
)
def test_other_arguments_get_a_plan_of_their_own(counted, other):
    function, runs = counted(twice)
    for make in lambda: torch.randn(8), other:
        for _ in range(3):
            function(Pair(make(), torch.randn(8)), torch.empty(4))
    assert len(runs) == 4


CONSTANT = torch.zeros(4)
UNREPEATABLE = {
    "writes": lambda pair, out: out.add_(0),
    "assigns": lambda pair, out: out.__setitem__(slice(0), 0),
    "reads a value": lambda pair, out: out[0].item(),
    "reads an address": lambda pair, out: out.data_ptr(),
    "copies": lambda pair, out: pair.a[::2].contiguous(),
    "fills": lambda pair, out: out.new_zeros(1),
    "uses another tensor": lambda pair, out: add[(1,)](Pair(out, CONSTANT), out),
    "launches unmarked": lambda pair, out: Add()[(1,)](pair, out.new_empty(4)),
    "allocates much": lambda pair, out: out.new_empty(launch.MAX_SCRATCH),
}


@pytest.mark.parametrize("also", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_a_launcher_that_does_more_runs_every_time(counted, also):
    function, runs = counted(lambda pair, out: (twice(pair, out), also(pair, out)))
    for _ in range(4):
        assert_twice(function, Pair(torch.randn(8), torch.randn(8)))
    assert len(runs) == 4


def test_nothing_is_recorded_where_torch_function_modes_are_off(counted):
    function, runs = counted(lambda pair, out: out.copy_(pair.a[:4] + pair.b[:4] + pair.b[4:]))
    with torch._C.DisableTorchFunction():
        for _ in range(4):
            assert_twice(function, Pair(torch.randn(8), torch.randn(8)))
    assert len(runs) == 4


def test_a_launcher_inside_another_is_part_of_its_plan(counted):
    inner, _ = counted(twice)
    outer, runs = counted(lambda pair, out: launch.is_aligned(out) and inner(pair, out))
    for _ in range(4):
        assert_twice(outer, Pair(torch.randn(8), torch.randn(8)))
    assert len(runs) == 2


def test_plans_are_bounded(counted, monkeypatch):
    monkeypatch.setattr(launch, "MAX_PLANS", 3)
    function, _ = counted(twice)
    for size in range(8, 20):
        assert_twice(function, Pair(torch.randn(size), torch.randn(size)))
        assert len(launch._plans) <= 3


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
    repeated = {key[0].__name__ for key, x in launch._plans.items() if isinstance(x, launch._Plan)}
    assert repeated >= {"_attend", "recur", "convolve", "screen_kv", "screen_states", "forward"}
    monkeypatch.setattr(launch, "_current_stream", lambda like: None)
    for result, expected in zip(planned, decode_steps(dtype), strict=True):
        assert torch.equal(result, expected)
