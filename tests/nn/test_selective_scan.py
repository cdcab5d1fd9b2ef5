"""Mamba-1's scan, against linear attention with a head for each channel."""

import pytest
import torch

from safeops import CacheIndex, StateCache, linear_attention
from safeops.fused.selective import selective_scan, selective_scan_on_cache
from safeops_kernels.args import SelectiveInputs
from tests.helpers import BACKENDS, DEVICE, assert_near, randn

CHANNELS, GROUPS, SIZE = 140, 2, 5


def make_inputs(batch, length, channels=CHANNELS):
    x, dt = randn(batch, channels, length).mT, randn(batch, length, channels).exp()
    b, c = randn(batch, length, GROUPS, 2 * SIZE).chunk(2, 3)
    return SelectiveInputs(x, dt, b, c, -randn(channels, SIZE).exp() / 4)


def take(inputs, *where):
    return SelectiveInputs(*(x[where] for x in inputs[:4]), inputs.rate)


def definition(inputs):
    x, dt, b, c, rate = (x.double() for x in inputs)
    options = {"log_decay": dt[..., None] * rate, "scale": 1.0, "backend": "torch"}
    return linear_attention(c, b, (dt * x)[..., None], **options)[0][..., 0]


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.quick_cases("torch")
def test_values_and_gradients_with_a_restart_and_a_state(backend):
    inputs = SelectiveInputs(*(x.requires_grad_() for x in make_inputs(1, 75, channels=6)))
    starts = torch.arange(70, device=DEVICE)[None] == 30
    first, state = selective_scan(take(inputs, slice(1), slice(70)), None, starts, backend)
    last, _ = selective_scan(take(inputs, slice(1), slice(70, 75)), state, None, backend)
    result, weights = torch.cat([first, last], 1), randn(1, 75, 6)
    samples = slice(30), slice(30, 75)
    expected = torch.cat([definition(take(inputs, slice(1), x)) for x in samples], 1)
    assert_near(result, expected)
    gradients = (torch.autograd.grad((x * weights).sum(), inputs) for x in (result, expected))
    for found, wanted in zip(*gradients, strict=True):
        assert_near(found, wanted)


def test_the_python_loop_saves_no_state_for_each_token():
    inputs, saved = SelectiveInputs(*(x.requires_grad_() for x in make_inputs(1, 200))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        selective_scan(inputs, None, None, "torch")
    assert sum(saved) < 200 * CHANNELS * SIZE / 2


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_goes_on_through_padded_packed_and_single_tokens(backend, on_device, request):
    if on_device:
        request.getfixturevalue("like_cuda")
    cache = StateCache(3, CHANNELS, SIZE, 1, device=DEVICE, backend=backend)
    cache.states.fill_(torch.nan)
    expected = definition(inputs := make_inputs(2, 8))
    calls = [
        ([[0], [1]], [[0, 1, 2, -1], [-1, -1, 0, 1]], [2, 0], None),
        ([[1] * 5 + [0] * 6], [[2, 3, 4, 5, 6, 3, 4, 5, 6, -1, -1]], [0, 1, 2], [0, 5, 5, 10]),
        ([[0], [1]], [[7], [7]], [2, 0], None),
    ]
    for sequences, positions, rows, offsets in calls:
        index = CacheIndex(tensor(positions), tensor(rows), cu_seqlens=offsets and tensor(offsets))
        where = tensor(sequences), index.positions
        result = selective_scan_on_cache(cache, index, take(inputs, *where))
        assert_near(result, expected[where] * (index.positions >= 0)[..., None])
    cache.check()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sequence_that_is_out_of_step_is_dropped_alone(backend, like_cuda):
    cache, inputs = (
        StateCache(2, CHANNELS, SIZE, 1, device=DEVICE, backend=backend),
        make_inputs(2, 2),
    )
    result = selective_scan_on_cache(cache, tensor([[0, 1], [3, 4]]), inputs)
    assert_near(result[0], definition(inputs)[0])
    assert result[1].isnan().all()
    assert not cache.states[1].any()
    with pytest.raises(IndexError, match="sequence 1"):
        cache.check()
