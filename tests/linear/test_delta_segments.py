"""The delta rule's kernels with time split into segments, and the history that they skip."""

import pytest
import torch

from safeops import CacheIndex, StateCache
from safeops.linear import reference
from safeops_kernels.common.hardware import Hardware
from safeops_kernels.delta import configs
from tests.helpers import DEVICE, KERNEL_DTYPES, assert_near, needs_triton, short_id
from tests.linear.cases import (
    assert_matches_when_long,
    differentiate,
    make_call,
    on,
    split_delta_rule,
)

pytestmark = needs_triton
H100 = Hardware(132, 227 * 1024, 9)


@pytest.mark.quick_cases("None-2-2-bfloat16")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize(("chunks", "parts"), [(1, 1), (2, 2), (3, 2)])
@pytest.mark.parametrize("decay", [None, "token"])
def test_heads_that_never_forget(monkeypatch, dtype, chunks, parts, decay):
    split_delta_rule(monkeypatch, chunks, parts)
    call = make_call((1, 333, 1, 24, 12), dtype, beta=0.1, decay=decay, qk_l2norm=True)
    if decay:
        call["log_decay"] /= 16
    assert_matches_when_long(on("triton"), call)


@pytest.mark.thorough
def test_rows_and_groups(monkeypatch):
    split_delta_rule(monkeypatch, 2, 2)
    call = make_call((2, 200, 1, 80, 20), beta=0.3, decay="token", group=2, qk_l2norm=True)
    assert_matches_when_long(on("triton"), call)


@pytest.mark.quick_cases("?0,5,5,140,141,270?")
@pytest.mark.parametrize(
    "offsets",
    [[0, 5, 5, 140, 141, 270], [0, 0, 300, 300], [0, 63, 159, 255, 300], [0, 95, 191], [0, 0]],
    ids=short_id,
)
def test_packed(monkeypatch, offsets):
    split_delta_rule(monkeypatch, 2, 2)
    call = make_call((1, 300, 1, 16, 16), beta=0.2, decay="token", offsets=offsets)
    assert_matches_when_long(on("triton"), call)


@pytest.mark.thorough
def test_bad_offsets_give_nan(monkeypatch):
    split_delta_rule(monkeypatch, 1)
    monkeypatch.setattr("safeops.linear.ops.check_offsets", lambda *_: None)
    call = make_call((1, 100, 1, 16, 16), beta=1, decay="head", offsets=[0, 2**30, 90])
    assert all(x.isnan().all() for x in differentiate(on("triton"), call)[0].values())


@pytest.mark.quick_cases("100")
@pytest.mark.parametrize("token", [0, 63, 64, 100, 127, 128, 200, 299])
def test_a_token_that_forgets_all(monkeypatch, token):
    split_delta_rule(monkeypatch, 4, 2)
    call = make_call((1, 300, 1, 16, 16), beta=0.1, decay="token")
    call["log_decay"] /= 16
    call["log_decay"][0, token] = -torch.inf
    assert_matches_when_long(on("triton"), call)


def test_huge_old_values_outlast_a_strong_decay(monkeypatch):
    """The decay is e⁻⁶⁰ by the boundary, but what it scales is larger still."""
    split_delta_rule(monkeypatch, 4, 2)
    call = make_call((1, 256, 1, 16, 16), beta=0.1, decay="token", state=False)
    call["log_decay"][:] = 0
    call["log_decay"][0, 70] = -60
    call["v"][:, :32] *= 1e30
    out, expected = on("triton")(**call)[0], reference.linear_attention(**call)[0]
    assert_near(out[:, 128:], expected[:, 128:])


def test_a_decay_that_unstable_writes_undo_skips_nothing(monkeypatch):
    split_delta_rule(monkeypatch, 4, 2)
    call = make_call((1, 256, 1, 16, 16), beta=1, decay="token")
    call["k"] = torch.eye(16, device=DEVICE)[0].expand_as(call["k"])
    call["v"][:] = 0
    call["beta"][:] = -3  # which multiplies the state's first row by 4
    call["log_decay"][:] = -torch.tensor(4.0).log()
    out, expected = on("triton")(**call)[0], reference.linear_attention(**call)[0]
    assert_near(out[:, 128:], expected[:, 128:], times=10)


def test_forgotten_chunks_are_not_read(monkeypatch):
    split_delta_rule(monkeypatch, 4, 2)
    call = make_call((1, 256, 1, 16, 16), beta=1, decay="token", state=False)
    call["log_decay"][0, 100] = -torch.inf
    expected = reference.linear_attention(**call)[0]
    call["v"][:, :96] = torch.nan
    assert_near(on("triton")(**call)[0][:, 128:], expected[:, 128:])


@pytest.mark.thorough
def test_a_state_cache_is_read_before_it_is_overwritten(monkeypatch, like_cuda):
    split_delta_rule(monkeypatch, 1)
    call = make_call((1, 120, 1, 16, 16), beta=0.1, state=False)
    state = StateCache(3, 1, 16, 16, device=DEVICE, backend="triton")
    row, outs = torch.tensor([2], device=DEVICE), []
    for piece in slice(0, 20), slice(20, 120):
        index = CacheIndex(torch.arange(120, device=DEVICE)[piece], row)
        outs.append(state(**{name: x[:, piece] for name, x in call.items()}, index=index))
    out, final_state = reference.linear_attention(**call)
    assert_near(torch.cat(outs, 1), out)
    assert_near(state.states[2:], final_state)


@pytest.mark.parametrize(
    ("length", "heads", "rows", "splits"),
    [(32768, 8, 1, True), (32768, 32, 1, True), (4096, 32, 8, False), (512, 8, 1, False)],
)
def test_time_is_split_only_to_fill_the_gpu(length, heads, rows, splits):
    job = configs.Job(torch.bfloat16, 128, 128, length, heads, 1, rows, packed=0, decays=True)
    assert (configs.schedule(H100, job).segment_length < length) == splits
