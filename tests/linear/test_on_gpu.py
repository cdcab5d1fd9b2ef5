"""What only shows on a GPU: 32-bit offsets, grid limits, long sums, races and compilations."""

import random
from itertools import accumulate

import pytest
import torch

from safeops import linear_attention
from tests.helpers import KERNEL_DTYPES, assert_near, randn, require_memory, short_id
from tests.linear.cases import (
    EVERYTHING,
    assert_matches_when_long,
    differentiate,
    make_call,
    on,
    split_every,
)

pytestmark = pytest.mark.cuda
DELTA = {"decay": "token", "beta": 1, "qk_l2norm": True, "group": 3}
KDA = {"decay": "channel", "beta": 1, "qk_l2norm": True}
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)


def mixed_offsets(count, longest):
    rng = random.Random(0)
    return [0, *accumulate(rng.randint(0, longest) for _ in range(count))]


@pytest.mark.parametrize(
    ("shape", "packed"),
    [
        ((33, 4096, 128, 128), False),
        ((1, 2**17 + 70, 128, 128), False),
        ((1, 2**20 + 70, 16, 128), True),
        ((4400, 16, 16, 16), False),
        ((4400, 2, 16, 16), False),
    ],
    ids=short_id,
)
def test_it_equals_its_slices_run_apart(shape, packed):
    require_memory(36)
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    log_decay = torch.rand(shape[:3], device="cuda") / -64
    start = 1000 if packed else 0
    offsets = torch.tensor([0, start, shape[1]], device="cuda") if packed else None

    def last_head(x, log_decay, start, **options):
        leaves = [y.detach().requires_grad_() for y in (x, x, x, log_decay)]
        out, state = on("triton", **options)(*leaves[:3], log_decay=leaves[3])
        results = [out, *torch.autograd.grad(out, leaves, x)]
        return [state[-1, -1].clone(), *(y[-1, start:, -1].clone() for y in results)]

    results = last_head(x, log_decay, start, cu_seqlens=offsets)
    expected = last_head(*(y[-1:, start:, -1:].clone() for y in (x, log_decay)), 0)
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, torch.bfloat16, times=1 + (result.ndim == 1))


@pytest.mark.parametrize("shape", [(1, 2**19 + 70, 34, 128), (4400, 16, 16, 16)], ids=short_id)
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_delta_rule_equals_its_slices_run_apart(shape, by_channel):
    require_memory(60)
    if by_channel and shape[1] > 16:  # Its states pass 2³¹ elements, and more would not fit.
        shape = 1, 2**18 + 70, 34, 128
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    gates = torch.rand(shape[:3], device="cuda")

    def last_head(x, gates):
        log_decay = x.abs() / -64 if by_channel else gates / -64
        leaves = [y.detach().requires_grad_() for y in (x, x, x, log_decay, gates)]
        out, state = on("triton", qk_l2norm=True)(*leaves[:3], log_decay=leaves[3], beta=leaves[4])
        results = [out, *torch.autograd.grad(out, leaves, x)]
        return [state[-1, -1].clone(), *(y[-1, :, -1].clone() for y in results)]

    expected = last_head(x[-1:, :, -1:].clone(), gates[-1:, :, -1:].clone())
    for result, wanted in zip(last_head(x, gates), expected, strict=True):
        assert_near(result, wanted, torch.bfloat16, times=1 + (result.ndim == 1))


@every_dtype
@pytest.mark.parametrize("decay", ["token", "channel"])
def test_each_rate_of_decay_in_a_long_delta_rule(dtype, decay):
    """Rate by rate, with time split as the schedule has it. The slowest heads never forget."""
    rates = torch.tensor([20, 3, 0.05, 0.01, 1e-3, 0], device="cuda")
    call = make_call((1, 12_000, len(rates), 128, 128), dtype, beta=1, qk_l2norm=True)
    like, rates = (call["beta"], rates) if decay == "token" else (call["k"], rates[:, None])
    call["log_decay"] = -rates * (0.5 + torch.rand_like(like, dtype=torch.float32))
    results, seeds = differentiate(on("triton"), call)
    expected, _ = differentiate(on("torch"), call, seeds, wide=True)
    for name, result in results.items():
        axis, times = 1 if name.endswith("state") else 2, 1 + (name in ("log_decay", "beta"))
        for ours, theirs in zip(result.unbind(axis), expected[name].unbind(axis), strict=True):
            assert_near(ours, theirs, dtype, times=times, name=name)


def test_more_than_65535_packed_sequences():
    offsets = mixed_offsets(70_000, 3)
    call = make_call((1, offsets[-1], 2, 16, 16), decay="token", offsets=offsets)
    out, state = on("triton")(**call)
    start = offsets[-20]
    last = {name: call[name][:, start:] for name in ("q", "k", "v", "log_decay")}
    last |= {
        "initial_state": call["initial_state"][-19:],
        "cu_seqlens": call["cu_seqlens"][-20:] - start,
    }
    expected = on("torch")(**last)
    assert_near(out[:, start:], expected[0])
    assert_near(state[-19:], expected[1])


@every_dtype
def test_long_positive_sums(dtype):
    inputs = [(randn(1, 65_536, 1, 64).abs() / 16).to(dtype).requires_grad_() for _ in range(3)]
    out, _ = linear_attention(*inputs)
    expected, _ = linear_attention(*(x.double() for x in inputs))
    assert_near(out, expected)
    gradients = [torch.autograd.grad(x.sum(), inputs) for x in (out, expected)]
    for result, wanted in zip(*gradients, strict=True):
        assert_near(result, wanted)


@every_dtype
@pytest.mark.parametrize("decay", ["head", "token"])
def test_each_rate_of_decay_over_many_tokens(dtype, decay, monkeypatch):
    """Rate by rate, or the slowest would hide the rest. In one segment, so errors can grow."""
    split_every(monkeypatch, 2**15)
    rates = torch.tensor([20, 3, 0.7, 0.05, 1e-3, 1e-5], device="cuda").repeat_interleave(4)
    call = make_call((1, 20_000, len(rates), 64, 64), dtype, decay=decay)
    call["log_decay"] = -rates * (
        1 if decay == "head" else 0.5 + torch.rand_like(call["log_decay"])
    )
    results, seeds = differentiate(on("triton"), call)
    expected, _ = differentiate(on("torch"), call, seeds, wide=True)
    for name, result in results.items():
        axis = 1 if name.endswith("state") else min(2, result.ndim - 1)
        for ours, theirs in zip(result.split(4, axis), expected[name].split(4, axis), strict=True):
            assert_near(ours, theirs, dtype, times=1 + (name == "log_decay"), name=name)


@pytest.mark.parametrize("options", [{}, {"decay": "head"}, EVERYTHING, DELTA, KDA], ids=short_id)
@pytest.mark.parametrize("packed", [False, True])
def test_every_run_gives_the_same_bits(options, packed):
    offsets = mixed_offsets(15, 400) if packed else None
    call = make_call((1, 6000, 4, 128, 128), torch.bfloat16, offsets=offsets, **options)
    assert_matches_when_long(on("triton"), call)
    first, seeds = differentiate(on("triton"), call)
    for _ in range(10):
        again, _ = differentiate(on("triton"), call, seeds)
        assert all(map(torch.equal, first.values(), again.values()))


@pytest.mark.parametrize(
    ("size", "head_first", "options"),
    [
        (8, False, {}),
        (64, True, {}),
        (64, True, EVERYTHING),
        (64, False, {"decay": "head"}),
        (64, False, DELTA),
        (128, False, KDA),
    ],
    ids=short_id,
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_new_length_compiles_no_kernel(size, head_first, options, packed, monkeypatch):
    import triton

    def train(length):
        offsets = [0, *sorted(random.choices(range(length), k=1 + length % 3))] if packed else None
        shape = (1 if packed else 2, length, 3, size, size)
        call = make_call(shape, torch.bfloat16, offsets=offsets, **options)
        for name in ("q", "k", "v", "log_decay") if head_first else ():
            if name in call:
                call[name] = call[name].transpose(1, 2).contiguous()
        differentiate(on("triton", head_first=head_first), call)

    for length in (5, 100, 20_000):  # a few tokens, time whole, and time split
        for more in range(3 if packed else 1):  # and each number of sequences, as of a batch
            train(length + more)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for length in (1, 2, 8, 9, 16, 63, 64, 1000, 1025, 4096, 7777, 65_536):
        train(length)
    assert compiled == []
