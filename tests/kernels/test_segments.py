"""Time cut into segments, and the marks behind log_decay's gradient, at sizes that tests reach."""

import random

import pytest
import torch

from safeops import linear_attention
from safeops_kernels.common.hardware import Hardware
from tests.helpers import KERNEL_DTYPES, needs_triton, short_id
from tests.linear.cases import EVERYTHING, assert_matches, cut_every, make_call, on

pytestmark = needs_triton
HOPPER = Hardware(132, 227 * 1024, 9)
OPTIONS = [
    {},
    {"decay": "token"},
    {"decay": "head", "group": 3},
    EVERYTHING,
    EVERYTHING | {"decay": "head"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=short_id)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_rows_cut_in_three(options, dtype, monkeypatch):
    cut_every(monkeypatch, 64)
    batch = 2 if dtype == torch.bfloat16 else 1
    assert_matches(on("triton"), make_call((batch, 150, 1, 16, 16), dtype, **options))


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("shape", [(2, 330, 1, 16, 16), (1, 257, 2, 80, 9)], ids=short_id)
def test_marks_between_cuts(state, normalize, shape, monkeypatch):
    cut_every(monkeypatch, 192, span=64)
    call = make_call(shape, torch.bfloat16, decay="token", normalize=normalize, state=state)
    assert_matches(on("triton", output_final_state=state), call)


@pytest.mark.parametrize("source", ["final_state", "one token", "both"])
def test_a_large_gradient_spreads_no_error_over_its_span(source):
    call = make_call((1, 898, 1, 16, 16), torch.bfloat16, decay="token", state=False)
    call["log_decay"] *= 20
    factors = torch.zeros_like(call["v"][..., :1]) + (source == "both") / 256
    factors[:, 513] = source == "one token"

    def weighted(function):
        def call(**inputs):
            out, state = function(**inputs)
            return out * factors, state * (source != "one token")

        return call

    assert_matches(weighted(on("triton")), call, exact=weighted(on("torch")))


@pytest.mark.parametrize("seed", range(8))
def test_packed_sequences_ignore_the_cuts(seed, monkeypatch):
    rng = random.Random(seed)
    step = rng.choice([25, 64, 100])
    cut_every(monkeypatch, step, span=64)
    places = [0, step, step, 2 * step, 200, *rng.sample(range(200), 3)]
    offsets = [0, *sorted(rng.sample(places, rng.randint(1, 4)))]
    call = make_call((1, 200, 1, 16, 20), offsets=offsets, **OPTIONS[seed % len(OPTIONS)])
    assert_matches(on("triton"), call)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_crosses_no_cut_into_another_sequence(monkeypatch):
    cut_every(monkeypatch, 16)
    call = make_call((1, 80, 1, 16, 16), decay="token", offsets=[0, 40, 80])
    call["v"][:, :40] = torch.nan
    assert on("triton")(**call)[0][:, 40:].isfinite().all()


def count_segments(sweeps, length, packed=0):
    from safeops_kernels.linear import tiles

    widest = tiles.choices(HOPPER, torch.bfloat16, 128, 128).lean
    return -(-length // tiles.schedule(HOPPER, widest, sweeps, length, 128, packed).segment_length)


def test_time_is_cut_when_that_fills_the_gpu():
    assert count_segments(16, 32_768) == count_segments(16, 32_768, packed=12) == 8
    assert count_segments(1, 2**20) > 100
    assert count_segments(16, 256, packed=256) >= 8
    assert count_segments(128, 32_768) == count_segments(16, 200) == 1


@pytest.mark.parametrize(
    ("length", "options"), [(1, EVERYTHING), (8, EVERYTHING), (70, {})], ids=short_id
)
def test_one_launch(length, options, monkeypatch):
    from triton.runtime import KernelInterface

    call, launched, launch = (
        make_call((1, length, 4, 16, 16), **options),
        [],
        KernelInterface.__getitem__,
    )
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda *args: launched.append(1) or launch(*args)
    )
    linear_attention(**call, backend="triton")
    assert len(launched) == 1


def test_the_users_allocator_stays_set():
    from triton.runtime._allocation import _allocator

    before = _allocator.get()
    on("triton")(**make_call((1, 20, 1, 16, 16)))
    assert _allocator.get() is before
