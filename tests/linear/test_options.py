"""Decay, normalize, qk_l2norm and grouped heads: alone, together, and at their edges."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import linear_attention
from safeops.linear import reference
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, assert_near, randn, short_id
from tests.linear.cases import (
    EVERYTHING,
    assert_matches,
    differentiate,
    make_call,
    on,
    quick_on_triton,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
OPTIONS = [
    {"decay": "head"},
    {"decay": "token"},
    {"normalize": True},
    {"qk_l2norm": True},
    {"group": 3},
    EVERYTHING,
    EVERYTHING | {"decay": "head"},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=short_id)


def test_the_reference_by_hand():
    q, k, v = torch.tensor([[1.0, 2], [3, 1], [5, 7]]).view(3, 1, 2, 1, 1)
    half = torch.tensor([0.5], dtype=torch.float64).log()
    out, state = reference.linear_attention(q, k, v, log_decay=half)
    assert out.flatten().tolist() == pytest.approx([15, 2 * (7.5 + 7)])
    out, state = reference.linear_attention(q, k, v, log_decay=half, normalize=True, eps=1)
    assert out.flatten().tolist() == pytest.approx([15 / 4, 29 / 6])
    assert state.flatten().tolist() == pytest.approx([14.5, 2.5])


@quick_on_triton("decay=head-float32-triton", "decay=token,*-float16-triton")
@every_backend
@every_dtype
@every_option
def test_each_option(backend, dtype, options):
    assert_matches(on(backend), make_call((1, 70, 2, 16, 16), dtype, **options))


@every_option
def test_float64(options):
    assert_matches(on("auto"), make_call((2, 300, 2, 5, 7), torch.float64, **options))


@quick_on_triton("0-triton", "1-triton", "9-triton")
@every_backend
@pytest.mark.parametrize("length", [0, 1, 8, 9, 63, 65])
def test_everything_at_awkward_sizes(backend, length):
    assert_matches(on(backend), make_call((1, length, 1, 60, 8), **EVERYTHING))


@st.composite
def calls(draw):
    """All but those whose gradients the manual says may cancel, and so miss the bound."""
    batch, length = draw(st.integers(1, 2)), draw(st.integers(2, 8) | st.integers(9, 100))
    ends = draw(st.none() | st.lists(st.integers(0, length), min_size=1, max_size=3))
    decay, normalize = draw(st.sampled_from([None, "head", "token"])), draw(st.booleans())
    heads = 3 if decay == "head" else draw(st.integers(1, 2))
    few_values = normalize and max(ends or [length]) < 9
    key_dim, value_dim = draw(st.integers(4, 48)), draw(st.integers(4, 48))
    torch.manual_seed(draw(st.integers(0, 99)))
    return make_call(
        (1 if ends else batch, length, heads, key_dim, value_dim),
        draw(st.sampled_from(KERNEL_DTYPES)),
        decay=decay,
        group=draw(st.integers(1, 2)),
        offsets=ends and [0, *sorted(ends)],
        state=few_values or draw(st.booleans()),
        normalize=normalize,
        qk_l2norm=draw(st.booleans()),
    )


@quick_on_triton()
@every_backend
@settings(max_examples=12)
@given(call=calls(), head_first=st.booleans(), data=st.data())
def test_random_shapes_strides_and_options(backend, call, head_first, data):
    def shuffled(x):
        order = data.draw(st.permutations(range(x.ndim)))
        return x.permute(order).contiguous().permute([order.index(n) for n in range(x.ndim)])

    def function(**call):
        for name, x in call.items():
            if isinstance(x, torch.Tensor):
                swap = head_first and x.ndim > 2 and name != "initial_state"
                call[name] = shuffled(x.transpose(1, 2) if swap else x)
        out, state = on(backend, head_first=head_first)(**call)
        return out.transpose(1, 2) if head_first else out, state

    assert_matches(function, call)


@quick_on_triton("65-token-float16-triton")
@every_backend
@every_dtype
@pytest.mark.parametrize("decay", ["head", "token"])
@pytest.mark.parametrize("length", [65, 70])
def test_a_strong_decay_keeps_even_its_tiny_gradient_accurate(backend, dtype, decay, length):
    call = make_call((1, length, 2, 16, 16), dtype, decay=decay)
    call["log_decay"].fill_(-20)
    assert_matches(on(backend), call)


@quick_on_triton("-inf-bfloat16-triton")
@every_backend
@every_dtype
@pytest.mark.parametrize("huge", [-torch.inf, -1e4, -1e30])
def test_a_huge_decay_costs_later_tokens_no_accuracy(backend, dtype, huge):
    call = make_call((1, 100, 1, 16, 16), dtype, decay="token")
    resets = [0, 3, 4, 5, 6, 7, 8, 40, 63, 64]
    call["log_decay"][:, resets] = huge
    results = assert_matches(on(backend), call)
    assert not results["log_decay"][:, resets].any()
    assert not results["initial_state"].any()


@quick_on_triton("3-triton")
@every_backend
@pytest.mark.parametrize("length", [3, 70])
def test_a_head_that_forgets_all(backend, length):
    call = make_call((1, length, 2, 16, 16), decay="head")
    call["log_decay"][0] = -torch.inf
    assert assert_matches(on(backend), call)["log_decay"][0] == 0


@every_backend
@pytest.mark.parametrize("length", [3, 70])
def test_a_nan_decay_shows(backend, length):
    call = make_call((1, length, 2, 16, 16), decay="token")
    call["log_decay"][:, 1, 0] = torch.nan
    out, _ = on(backend)(**call)
    assert out[:, 1:, 0].isnan().all()
    assert out[:, :, 1].isfinite().all()


@quick_on_triton("8-*")
@every_backend
@pytest.mark.parametrize(("length", "log_decay"), [(8, -2e-8), (640, -1e-9)])
def test_a_decay_too_slow_for_a_float32_factor_still_counts(backend, length, log_decay):
    """exp of a step's decay rounds to 1, so long sequences would drift from the true result."""
    call = make_call((1, length, 1, 16, 16), decay="head")
    call["v"] = call["v"] * 1e-4
    call["log_decay"].fill_(log_decay)
    state = on(backend)(**call)[1].double()
    exact = reference.linear_attention(**call)[1]
    drift = ((state - exact) * exact).sum() / exact.square().sum()
    assert abs(drift) < abs(length * log_decay) / 4


@quick_on_triton()
@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=short_id)
@pytest.mark.parametrize("decay", ["head", "token"])
def test_log_decay_has_a_dtype_of_its_own(backend, dtype, decay):
    call = make_call((1, 20, 2, 16, 16), torch.bfloat16, decay=decay)
    call["log_decay"] = call["log_decay"].to(dtype)
    assert assert_matches(on(backend), call)["log_decay"].dtype == dtype


@quick_on_triton()
@every_backend
def test_a_fixed_decay_leaves_the_other_gradients_as_they_are(backend):
    call = make_call((1, 70, 2, 16, 16), decay="token")
    expected, seeds = differentiate(on(backend), call)
    results, _ = differentiate(on(backend, log_decay=call.pop("log_decay")), call, seeds)
    for name, result in results.items():
        assert_near(result, expected[name])


@quick_on_triton("plain-triton")
@every_backend
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_pieces_chained_through_the_state(backend, options):
    def chained(q, k, v, initial_state, log_decay=None, **call):
        outs, start = [], 0
        for count in (1, 2, 0, 1, 12):
            part, start = slice(start, start + count), start + count
            out, initial_state = on(backend)(
                *(x[:, part] for x in (q, k, v)),
                initial_state=initial_state,
                log_decay=None if log_decay is None else log_decay[:, part],
                **call,
            )
            outs.append(out)
        return torch.cat(outs, dim=1), initial_state

    assert_matches(chained, make_call((1, 16, 1, 16, 16), **options))


@every_backend
@pytest.mark.parametrize("length", [3, 70])
def test_normalize_averages_v_so_k_has_no_effect_on_a_constant(backend, length):
    call = make_call((1, length, 1, 16, 16), normalize=True, state=False)
    k = call["k"].requires_grad_()
    out, state = on(backend)(**call | {"v": torch.full_like(call["v"], 3)})
    assert_near(out, torch.full_like(out, 3))
    assert_near(state[..., -1], k.sum(1))
    assert torch.autograd.grad(out.sum(), k)[0].abs().max() < 1e-4  # the numerator's share is ~10


@quick_on_triton("float32-250.0-*")
@every_backend
@pytest.mark.parametrize("length", [3, 70])
@pytest.mark.parametrize("eps", [0, 250.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short_id)
def test_eps_and_scale_in_the_denominator(backend, length, eps, dtype):
    assert_matches(
        on(backend), make_call((1, length, 1, 16, 16), dtype, normalize=True, eps=eps, scale=3)
    )


@every_backend
@pytest.mark.parametrize("option", ["normalize", "qk_l2norm"])
def test_a_zero_query_gives_zero(backend, option):
    call = make_call((1, 20, 1, 16, 16), **{option: True})
    call["q"][:, 5] = 0
    assert not assert_matches(on(backend), call)["out"][:, 5].any()


@quick_on_triton()
@every_backend
@every_dtype
def test_normalize_when_v_has_a_mean(backend, dtype):
    def centred(v, **call):
        """What the manual advises for the kernels in bfloat16."""
        mean = v.detach().mean(1, keepdim=True)
        return on(backend)(v=v - mean, **call)[0] + mean, None

    call = make_call((1, 512, 1, 16, 16), dtype, normalize=True, state=False)
    plain = on(backend, output_final_state=False)
    function = centred if (backend, dtype) == ("triton", torch.bfloat16) else plain
    assert_matches(function, call | {"v": call["v"] + 1})


@every_backend
def test_float16_denominators_may_leave_its_range(backend):
    call = make_call((1, 130, 1, 16, 16), torch.float16, normalize=True, state=False)
    assert_matches(on(backend), call | {"q": call["q"] * 30, "k": call["k"] * 1000})


@pytest.mark.quick_cases("False-torch")
@every_backend
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_narrows_neither_the_decay_nor_the_state(backend, compiled):
    call = make_call((1, 70, 1, 16, 16), **EVERYTHING)
    narrowed = {name: call[name].bfloat16() for name in "qkv"}
    function = torch.compile(linear_attention, fullgraph=True) if compiled else linear_attention
    expected, seeds = differentiate(on(backend), call | narrowed)
    with torch.autocast(DEVICE, torch.bfloat16):
        results, _ = differentiate(
            lambda **call: function(**call, output_final_state=True, backend=backend), call, seeds
        )
    for name, result in results.items():
        assert result.dtype == (torch.bfloat16 if name == "out" else torch.float32)
        assert torch.equal(result, expected[name].to(result.dtype))


@every_backend
@pytest.mark.parametrize("decay", [None, "head", "token"])
def test_the_backward_pass_keeps_only_the_inputs(backend, decay):
    call = make_call((1, 130, 1, 16, 16), decay=decay)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        on(backend)(**{name: x.requires_grad_() for name, x in call.items()})
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in call.values()}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": randn(2, 5, 3, 4)}, ValueError, "multiple of its heads"),
        ({"v": randn(2, 5, 0, 4)}, ValueError, "multiple of its heads"),
        ({"log_decay": -0.1}, TypeError, "log_decay must be a tensor"),
        ({"log_decay": randn(2)}, ValueError, r"\[value_heads\] = \[4\]"),
        ({"log_decay": randn(2, 4, 5)}, ValueError, r"= \[2, 5, 4\] or .*, got \[2, 4, 5\]"),
        ({"log_decay": randn(2, 5, 4, 7)}, ValueError, r"key_dim\] = \[2, 5, 4, 8\]"),
        ({"log_decay": randn(4).long()}, TypeError, "log_decay must be float16 or"),
        ({"log_decay": randn(4, device="meta")}, ValueError, "log_decay must be on"),
        ({"initial_state": randn(2, 4, 8, 4), "normalize": True}, ValueError, r"value_dim \+ 1"),
        ({"eps": -1.0}, ValueError, "eps must be finite and at least 0"),
        ({"eps": None}, TypeError, "eps must be a float"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        linear_attention(**make_call((2, 5, 2, 8, 4), group=2, state=False) | change)
