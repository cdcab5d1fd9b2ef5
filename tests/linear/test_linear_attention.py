import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from safeops import linear_attention
from safeops.linear import reference
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, assert_near, randn, short_id
from tests.linear.cases import assert_matches, make_call, quick_on_triton

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def make_inputs(batch, length, heads, key_dim, value_dim, dtype=torch.float32):
    return tuple(make_call((batch, length, heads, key_dim, value_dim), dtype).values())


def with_state(backend, **options):
    return lambda q, k, v, state: linear_attention(
        q, k, v, initial_state=state, output_final_state=True, backend=backend, **options
    )


def assert_matches_reference(function, inputs, scale=None):
    call = dict(zip(("q", "k", "v", "initial_state"), inputs, strict=True))
    exact = partial(reference.linear_attention, scale=scale)
    assert_matches(lambda **call: function(*call.values()), call, exact)


@quick_on_triton("(2,0,*", "(1,63,*")
@pytest.mark.parametrize(
    "shape",
    [
        (2, 0, 2, 16, 16),
        (2, 1, 3, 1, 1),
        (1, 63, 2, 8, 60),
        (2, 65, 1, 100, 32),
        (1, 130, 2, 64, 64),
    ],
    ids=short_id,
)
def test_awkward_sizes(backend, shape):
    assert_matches_reference(with_state(backend), make_inputs(*shape))


@pytest.mark.quick_cases("64-bfloat16-torch")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_compiled_with_transposed_inputs(backend, dtype, size):
    q, k, v, state = make_inputs(1, 70, 2, size, size, dtype)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    compiled = torch.compile(with_state(backend), fullgraph=True)
    assert_matches_reference(compiled, (q, k, v, state.mT.contiguous().mT))


@quick_on_triton("0.0-triton", "2-triton")
@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0, 1e-20, 2, np.float32(0.5)])
def test_scale(backend, scale):
    assert_matches_reference(with_state(backend, scale=scale), make_inputs(1, 9, 2, 16, 16), scale)


def test_any_truth_value_serves_as_a_flag(backend):
    call = make_call((1, 3, 1, 16, 16), normalize=True)
    flags = {"normalize": 2, "qk_l2norm": np.True_, "output_final_state": 1, "head_first": None}
    expected = reference.linear_attention(**call, qk_l2norm=True, eps=1.0)
    for change in {}, {"qk_l2norm": 1}:  # numpy's types go through the dispatcher, and ints don't
        results = linear_attention(**call | flags | change, eps=1, backend=backend)
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted)


def test_head_first(backend):
    def swapped(q, k, v, state):
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        out, state = with_state(backend, head_first=True)(q, k, v, state)
        assert out.is_contiguous()
        return out.transpose(1, 2), state

    assert_matches_reference(swapped, make_inputs(2, 37, 3, 16, 32))


@quick_on_triton("1-triton")
@pytest.mark.parametrize("offset", [0, 1])
def test_slices_of_one_projection_read_nothing_beside_them(backend, offset):
    q, k, v, state = make_inputs(2, 37, 2, 16, 16)
    projection = torch.full((2, 50, 2, 96), torch.nan, device=DEVICE)
    views = [projection[:, :37, :, start + offset :][..., :16] for start in (0, 32, 64)]
    for view, x in zip(views, (q, k, v), strict=True):
        view.copy_(x)
    assert_matches_reference(with_state(backend), (*views, state))


@quick_on_triton()
@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(backend, axis):
    inputs = [x.narrow(axis, 0, 1).expand_as(x) for x in make_inputs(2, 70, 2, 16, 16)]
    assert_matches_reference(with_state(backend), inputs)


def test_from_a_new_thread(backend):
    """A new thread has no CUDA context until something gives it one."""
    inputs = make_inputs(1, 20, 2, 16, 16)
    expected = [with_state(backend)(*inputs) for _ in range(2)].pop()  # also warms the allocator
    with ThreadPoolExecutor(1) as pool:
        assert all(map(torch.equal, pool.submit(with_state(backend), *inputs).result(), expected))


def test_forward_mode_is_refused(backend):
    q, k, v, state = make_inputs(1, 3, 1, 16, 16)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda q: with_state(backend)(q, k, v, state), (q,), (q,))


def test_dynamo_doesnt_trace_inside_the_op(backend):
    @torch.compiler.disable(recursive=False)
    def skipped(q, k, v):
        return torch.ops.safeops.linear_attention.default(
            q, k, v, None, None, False, False, backend
        )

    q, k, v, _ = (x.requires_grad_() for x in make_inputs(1, 3, 1, 16, 16))
    graphs = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*Dynamo does not know")
        out = torch.compile(lambda *x: skipped(*x), backend=lambda g, _: graphs.append(g) or g)(
            q, k, v
        )
    assert graphs == []
    assert_near(out[0], reference.linear_attention(q, k, v)[0])


def test_torch_func_grad_is_refused(backend):
    q, k, v, state = make_inputs(1, 3, 1, 16, 16)
    with pytest.raises(NotImplementedError, match=r"Use torch\.autograd\.grad"):
        torch.func.grad(lambda q: with_state(backend)(q, k, v, state)[0].sum())(q)


def test_a_second_derivative_is_refused(backend):
    q, k, v, state = (x.requires_grad_() for x in make_inputs(1, 3, 1, 16, 16))
    (dq,) = torch.autograd.grad(with_state(backend)(q, k, v, state)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


@quick_on_triton()
def test_no_state_and_a_broadcast_gradient(backend):
    inputs = [x.requires_grad_() for x in make_inputs(2, 70, 2, 16, 32)[:3]]
    out, state = linear_attention(*inputs, backend=backend)
    expected, _ = reference.linear_attention(*inputs)
    assert state is None
    assert_near(out, expected)
    gradients = [torch.autograd.grad(x.sum(), inputs) for x in (out, expected)]
    for result, wanted in zip(*gradients, strict=True):
        assert_near(result, wanted)


def test_a_gradient_of_zeros_that_has_no_memory(backend):
    """sgn's backward pass gives one, which only the dispatcher fills in."""
    q, k, v, _ = (x.requires_grad_() for x in make_inputs(1, 12, 1, 16, 16))
    linear_attention(q, k, v, backend=backend)[0].sgn().sum().backward()
    assert not q.grad.any()


def test_gradient_from_the_final_state_alone(backend):
    q, k, v, state = (x.requires_grad_() for x in make_inputs(1, 5, 2, 16, 16))
    with_state(backend)(q, k, v, state)[1].sum().backward()
    assert not q.grad.any()
    assert_near(k.grad, v.sum(-1, keepdim=True).expand_as(k))
    assert_near(state.grad, torch.ones_like(state))


@pytest.mark.parametrize(
    ("q_size", "k_size", "v_size"), [(1e-3, 200, 200), (200, 200, 1e-3), (1e-3, 1e-3, 1e3)]
)
def test_float16_sums_may_leave_its_range(backend, q_size, k_size, v_size):
    q, k, v, _ = make_inputs(1, 130, 1, 16, 16, torch.float16)
    q, k, v = q * q_size, k * k_size, v * v_size
    assert_near(
        linear_attention(q, k, v, backend=backend)[0], reference.linear_attention(q, k, v)[0]
    )


@pytest.mark.quick_cases("False-*")
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(backend, compiled):
    q, k, v, state = make_inputs(1, 70, 2, 16, 16)
    function = with_state(backend)
    function = torch.compile(function, fullgraph=True) if compiled else function
    with torch.autocast(DEVICE, torch.bfloat16):
        out, final = function(q, k.bfloat16(), v, state)
    expected = reference.linear_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), state)
    assert (out.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    assert_near(out, expected[0])
    assert_near(final, expected[1])


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [((1, 70, 2, 8, 8), torch.float64, "float64"), ((1, 3, 1, 257, 8), torch.float32, "up to 256")],
)
def test_past_the_kernels_limits(backend, shape, dtype, message):
    inputs = make_inputs(*shape, dtype)
    if backend == "triton":
        with pytest.raises(ValueError, match=message):
            with_state("triton")(*inputs)
    else:
        assert_matches_reference(with_state("auto"), inputs)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8, 8), (2, 3, 0, 8, 8)], ids=short_id)
def test_no_sequences_or_no_heads(backend, shape):
    assert_matches_reference(with_state(backend), make_inputs(*shape))


@pytest.mark.quick_cases("False-*")
@pytest.mark.parametrize("compiled", [False, True])
def test_swapped_axes_draw_a_warning(backend, compiled):
    function = torch.compile(linear_attention, fullgraph=True) if compiled else linear_attention
    x = randn(0, 4, 257, 2)
    with pytest.warns(UserWarning, match="head_first=True"):
        function(x, x, x, backend=backend)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*head_first")
        function(x, x, x, head_first=True, backend=backend)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
        ({"q": torch.ones(2, 5, 8)}, ValueError, r"q must be \[batch, time, heads, key_dim\]"),
        ({"k": torch.ones(2, 3, 5, 8)}, ValueError, r"\[2, 5, 3, 8\] like q.*head_first=True"),
        ({"v": torch.ones(2, 4, 3, 4)}, ValueError, r"v must be .* got \[2, 4, 3, 4\]"),
        ({"v": torch.ones(2, 5, 3, 0)}, ValueError, "at least 1"),
        ({"v": torch.ones(2, 5, 3, 4).half()}, TypeError, "one dtype"),
        ({"k": torch.ones(2, 5, 3, 8).long()}, TypeError, "k must be float16 or"),
        ({"k": torch.ones(2, 5, 3, 8, device="meta")}, ValueError, "k must be on cpu"),
        ({"initial_state": torch.ones(2, 3, 4, 8)}, ValueError, r"= \[2, 3, 8, 4\]"),
        ({"initial_state": torch.ones(2, 3, 8, 4).half()}, TypeError, "must be float32"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a float"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"normalize": "False"}, TypeError, "normalize must be a bool"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(backend, change, error, message):
    good = {"q": torch.ones(2, 5, 3, 8), "k": torch.ones(2, 5, 3, 8), "v": torch.ones(2, 5, 3, 4)}
    with pytest.raises(error, match=message):
        linear_attention(**good | {"backend": backend} | change)
