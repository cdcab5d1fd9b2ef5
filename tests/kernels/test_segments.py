"""State passing between segments, and the checkpoints behind log_decay's gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import linear_attention
from safeops_kernels.common.hardware import Hardware
from tests.helpers import KERNEL_DTYPES, needs_triton, short_id
from tests.linear.cases import EVERYTHING, assert_matches, make_call, on, split_every

pytestmark = needs_triton
HOPPER = Hardware(132, 227 * 1024, 9)
OPTIONS = [
    {},
    {"decay": "token"},
    {"decay": "head", "group": 3},
    EVERYTHING,
    EVERYTHING | {"decay": "head"},
]


@pytest.mark.quick_cases("float32-plain", "float16-decay=token")
@pytest.mark.parametrize("options", OPTIONS, ids=short_id)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_rows_split_in_three(options, dtype, monkeypatch):
    split_every(monkeypatch, 64)
    batch = 2 if dtype == torch.bfloat16 else 1
    assert_matches(on("triton"), make_call((batch, 150, 1, 16, 16), dtype, **options))


@pytest.mark.quick_cases("(2,330,1,16,16)-False-True")
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("shape", [(2, 330, 1, 16, 16), (1, 257, 2, 80, 9)], ids=short_id)
def test_checkpoints_between_boundaries(state, normalize, shape, monkeypatch):
    split_every(monkeypatch, 192, interval=64)
    call = make_call(shape, torch.bfloat16, decay="token", normalize=normalize, state=state)
    assert_matches(on("triton", output_final_state=state), call)


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["final_state", "one token", "both"])
def test_a_large_gradient_spreads_no_error_over_its_interval(source):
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


@pytest.mark.quick_cases("plain")
@pytest.mark.parametrize("options", OPTIONS, ids=short_id)
@settings(max_examples=3)
@given(step=st.sampled_from([25, 64, 100]), data=st.data())
def test_packed_sequences_ignore_the_boundaries(options, step, data):
    places = st.sampled_from([200, step, 2 * step, 0]) | st.integers(0, 199)
    offsets = [0, *sorted(data.draw(st.lists(places, min_size=1, max_size=4)))]
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        split_every(monkeypatch, step, interval=64)
        assert_matches(on("triton"), make_call((1, 200, 1, 16, 20), offsets=offsets, **options))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_crosses_no_boundary_into_another_sequence(monkeypatch):
    split_every(monkeypatch, 16)
    call = make_call((1, 80, 1, 16, 16), decay="token", offsets=[0, 40, 80])
    call["v"][:, :40] = torch.nan
    assert on("triton")(**call)[0][:, 40:].isfinite().all()


def count_segments(scans, length, packed=0):
    from safeops_kernels.linear import configs

    widest = configs.choose(HOPPER, torch.bfloat16, 128, 128).plain
    _, step = configs.schedule(HOPPER, widest, scans, length, 128, packed)
    return -(-length // step)


def test_time_is_split_when_that_fills_the_gpu():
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
