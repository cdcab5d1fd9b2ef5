from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import StateCache, causal_conv1d
from safeops.conv import reference
from tests.helpers import (
    BACKENDS,
    DEVICE,
    KERNEL_DTYPES,
    assert_near,
    needs_triton,
    randn,
    require_memory,
    short_id,
)

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def make_inputs(batch, length, channels, size, dtype=torch.float32, *, bias=True):
    shapes = [(batch, length, channels), (channels, size), (channels,)][: 2 + bias]
    return [randn(*shape, dtype=dtype) for shape in shapes]


def differentiate(function, inputs, d_y):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    if not y.requires_grad:  # the reference, of no tokens
        return [y, *map(torch.zeros_like, leaves)]
    return [y, *torch.autograd.grad(y, leaves, d_y.to(y.dtype), materialize_grads=True)]


def assert_matches(backend, inputs, offsets=None, **options):
    if offsets is not None:
        options["cu_seqlens"] = torch.tensor(offsets, device=DEVICE)
    d_y, wide = torch.randn_like(inputs[0]), [x.double() for x in inputs]
    results = differentiate(partial(causal_conv1d, backend=backend, **options), inputs, d_y)
    expected = differentiate(partial(reference.causal_conv1d, **options), wide, d_y)
    for result, wanted, x in zip(results, expected, [inputs[0], *inputs], strict=True):
        assert result.dtype == x.dtype
        assert_near(result, wanted)


def test_the_reference_is_torchs_conv1d():
    x, weight, bias = (x.double() for x in make_inputs(2, 9, 3, 4))
    y = torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=3)
    expected = torch.nn.functional.silu(y[..., :9]).mT
    assert_near(reference.causal_conv1d(x, weight, bias, activation="silu"), expected)


@each_backend
@pytest.mark.quick_cases("*torch", "silu-bfloat16-*")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_values_and_gradients(backend, dtype, activation):
    inputs = make_inputs(2, 37, 40, 4, dtype, bias=activation is not None)
    assert_matches(backend, inputs, activation=activation)


@each_backend
@pytest.mark.quick_cases("*torch", "(1,0,*", "(1,2,*", "(1,9,*")
@pytest.mark.parametrize(
    "shape",
    [(1, 0, 3, 4), (0, 5, 3, 4), (1, 1, 1, 2), (1, 2, 8, 4), (1, 9, 5, 1), (1, 150, 2, 32),
     (1, 20, 600, 3)],
    ids=short_id,
)  # fmt: skip
def test_shapes(backend, shape):
    assert_matches(backend, make_inputs(*shape), activation="silu")


@each_backend
@pytest.mark.quick_cases("*torch", "?0,3,3,*")
@pytest.mark.parametrize(
    "offsets", [[0, 3, 3, 4, 17, 30], [0, 0, 40, 40], [0, 0], [0]], ids=short_id
)
def test_packed(backend, offsets):
    assert_matches(backend, make_inputs(1, 40, 8, 4), offsets, activation="silu")


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 6), st.integers(0, 3))
def test_any_packing(lengths, size, spare):
    inputs = make_inputs(1, sum(lengths) + spare, 3, size)
    assert_matches("auto", inputs, [0, *accumulate(lengths)], activation="silu")


@each_backend
def test_a_nan_stays_in_its_sequence(backend):
    inputs, d_y = make_inputs(1, 24, 8, 4), randn(1, 24, 8)
    offsets = torch.tensor([0, 6, 12, 20], device=DEVICE)
    run = partial(causal_conv1d, activation="silu", cu_seqlens=offsets, backend=backend)
    clean = differentiate(run, inputs, d_y)
    inputs[0][:, 20:] = d_y[:, 20:] = torch.nan
    assert all(map(torch.equal, differentiate(run, inputs, d_y), clean))
    inputs[0][:, 6:12] = d_y[:, 6:12] = torch.nan
    others = [*range(6), *range(12, 24)]
    for result, wanted in zip(differentiate(run, inputs, d_y)[:2], clean, strict=False):
        assert torch.equal(result[:, others], wanted[:, others])


@each_backend
def test_bad_offsets_raise_or_give_nan(backend, monkeypatch):
    inputs, offsets = make_inputs(1, 9, 4, 3), torch.tensor([0, 2**30, 5], device=DEVICE)
    run = partial(causal_conv1d, cu_seqlens=offsets, backend=backend)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="entries 1 and 2"):
            run(*inputs)
    monkeypatch.setattr("safeops.conv.ops.check_offsets", lambda *_: None)
    assert all(x.isnan().all() for x in differentiate(run, inputs, inputs[0]))


@each_backend
def test_any_strides_and_wider_parameters(backend):
    weight, bias = randn(4, 16).T, randn(32)[::2]
    whole = randn(2, 11, 40, dtype=torch.bfloat16)
    for x in whole[..., 8:24], whole[..., 3:19], whole.mT.contiguous().mT[..., :16]:
        results = differentiate(partial(causal_conv1d, backend=backend), [x, weight, bias], x)
        wide = [each.double() for each in (x, weight, bias)]
        for pair in zip(results, differentiate(reference.causal_conv1d, wide, x), strict=True):
            assert_near(*pair)
    y = causal_conv1d(x.requires_grad_(), weight, backend=backend)
    y.sum().backward()  # a gradient whose strides are all 0
    assert_near(x.grad[0, 0], weight.sum(1))


@each_backend
def test_extreme_inputs_to_silu(backend):
    x = torch.tensor([-1e30, -200.0, 0.0, 200.0, 1e30], device=DEVICE).view(1, 5, 1)
    run = partial(causal_conv1d, activation="silu", backend=backend)
    y, d_x, _ = differentiate(run, [x, torch.ones(1, 1, device=DEVICE)], torch.ones_like(x))
    assert torch.equal(y, x.clamp(min=0))
    assert_near(d_x, (x.sign() + 1) / 2)


def test_a_state_cache_goes_on_from_the_same_convolution():
    (x, weight), positions = make_inputs(1, 9, 6, 3, bias=False), torch.arange(9, device=DEVICE)
    state = StateCache(1, 1, 1, 1, conv_dim=6, conv_size=3, device=DEVICE)
    parts = [state.convolve(x[:, at], weight, positions[at]) for at in (slice(5), slice(5, 9))]
    assert_near(torch.cat(parts, 1), causal_conv1d(x, weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": randn(5, 3)}, ValueError, r"x must be \[batch, time, channels\]"),
        ({"x": randn(1, 3, 5)}, ValueError, r"channels=5.*transpose"),
        ({"x": randn(1, 5, 3).long()}, TypeError, "x must be float16"),
        ({"weight": randn(3, 1, 4)}, ValueError, "squeeze"),
        ({"weight": randn(3, 33)}, ValueError, "from 1 to 32"),
        ({"weight": randn(3, 0)}, ValueError, "from 1 to 32"),
        ({"weight": torch.empty(3, 4, device="meta")}, ValueError, "must be on"),
        ({"bias": randn(1)}, ValueError, r"bias must be \[channels=3\]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor"),
        ({"activation": "relu"}, ValueError, "activation must be one of"),
        ({"cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**{"x": randn(1, 5, 3), "weight": randn(3, 4)} | change)


@pytest.mark.cuda
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_long_stretches_give_the_same_bits_on_every_run(dtype, packed):
    inputs, options = make_inputs(1, 30_001, 4104, 4, dtype), {"activation": "silu"}
    if packed:
        options["cu_seqlens"] = torch.tensor([0, 1, 125, 128, 9000, 29_990], device=DEVICE)
    d_y, wide = torch.randn_like(inputs[0]), [x.double() for x in inputs]
    first, again = (differentiate(partial(causal_conv1d, **options), inputs, d_y) for _ in "12")
    assert all(map(torch.equal, first, again))
    for pair in zip(
        first, differentiate(partial(causal_conv1d, **options), wide, d_y), strict=True
    ):
        assert_near(*pair)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(1, 2**18 + 9, 8192), (70_000, 4, 8192)], ids=short_id)
def test_more_than_2_to_the_31_elements(shape):
    require_memory(30)
    x, weight = torch.randn(shape, dtype=torch.bfloat16, device="cuda"), randn(shape[2], 4)
    whole = differentiate(causal_conv1d, [x, weight], x)
    end = x[-1:, -50:].clone()
    for result, wanted in zip(
        whole[:2], differentiate(causal_conv1d, [end, weight], end), strict=False
    ):
        assert torch.equal(result[-1:, -1], wanted[:, -1])


@needs_triton
@pytest.mark.cuda
def test_a_new_length_compiles_no_kernel(monkeypatch):
    import triton

    def train(length):
        for channels in 60, 64:
            inputs = make_inputs(2, length, channels, 4)
            differentiate(causal_conv1d, inputs, inputs[0])

    train(5)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for length in (1, 2, 16, 63, 64, 4096):
        train(length)
    assert compiled == []
