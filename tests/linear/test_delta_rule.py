from functools import partial

import pytest
import torch

from safeops import linear_attention
from safeops.linear import reference
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, assert_near, randn, short_id
from tests.linear.cases import assert_matches, differentiate, make_call, on, quick_on_triton

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
SHAPE = (2, 135, 2, 24, 40) if DEVICE == "cuda" else (2, 135, 1, 24, 12)  # the interpreter is slow


def test_a_key_that_is_written_again_holds_its_last_value(backend):
    k = torch.eye(16, device=DEVICE)[torch.arange(100) % 7][None, :, None]
    v = randn(1, 100, 1, 16)
    out, state = on(backend, scale=1.0)(k, k, v, beta=torch.ones(1, 100, 1, device=DEVICE))
    assert_near(out, v)
    assert_near(state[0, 0, :7], v[0, [98, 99, 93, 94, 95, 96, 97], 0])


@quick_on_triton("state=False-float16-triton")
@every_dtype
@pytest.mark.parametrize(
    "options",
    [
        {"state": False},
        {"decay": "head", "scale": 0.3, "group": 6},  # with three, all their sums can cancel
        {"decay": "token", "qk_l2norm": True, "group": 2},
    ],
    ids=short_id,
)
def test_values_and_gradients(backend, dtype, options):
    assert_matches(on(backend), make_call(SHAPE, dtype, beta=2, **options))


@quick_on_triton("0-triton", "1-triton")
@pytest.mark.parametrize("length", [0, 1, 2, 8, 9, 63, 64, 65])
def test_lengths(backend, length):
    assert_matches(
        on(backend), make_call((2, length, 2, 16, 8), beta=1, decay="token", qk_l2norm=True)
    )


@quick_on_triton("(1,3)-triton")
@pytest.mark.parametrize("sizes", [(1, 3), (8, 100), (100, 60), (130, 1)], ids=short_id)
def test_head_sizes(backend, sizes):
    assert_matches(on(backend), make_call((1, 70, 2, *sizes), beta=1, decay="token"))


@quick_on_triton("?0,3,3,8?-bfloat16-triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
@pytest.mark.parametrize(
    "offsets", [[0, 3, 3, 8], [0, 0, 64, 65, 130, 150, 150], [0, 150], [0, 0]], ids=short_id
)
def test_packed(backend, dtype, offsets):
    options = {"decay": "token", "qk_l2norm": True, "group": 2, "offsets": offsets}
    call = make_call((1, 150, 1, 16, 24), dtype, beta=2, **options)
    results = assert_matches(on(backend), call)
    for name in ("q", "k", "v", "log_decay", "beta"):
        call[name][:, offsets[-1] :] = torch.nan
    seeds = {name: torch.ones_like(results[name]) for name in ("out", "final_state")}
    assert all(x.isfinite().all() for x in differentiate(on(backend), call, seeds)[0].values())


def test_bad_offsets_give_nan_on_a_gpu(backend, monkeypatch):
    monkeypatch.setattr("safeops.linear.ops.check_offsets", lambda *_: None)
    call = make_call((1, 70, 1, 16, 16), beta=1, decay="head", offsets=[0, 2**30, 60])
    assert all(x.isnan().all() for x in differentiate(on(backend), call)[0].values())


@quick_on_triton()
@every_dtype
@pytest.mark.parametrize(("distinct", "beta"), [(1, 1.0), (3, 0.99)])
def test_repeated_keys(backend, dtype, distinct, beta):
    """Each token undoes the last, so what is left is a small difference of many terms."""
    call = make_call((1, 200, 1, 32, 32), dtype, beta=1, decay="token")
    call["k"] = call["k"][:, torch.randint(distinct, (200,))]
    assert_matches(on(backend), call | {"beta": torch.full_like(call["beta"], beta)})


@quick_on_triton()
def test_betas_gradient_doesnt_cancel_when_one_key_repeats(backend):
    call = make_call((4, 130, 1, 32, 32), torch.bfloat16, beta=1, decay="token")
    call |= {"k": call["k"][:, [0] * 130], "beta": torch.ones_like(call["beta"])}
    results, seeds = differentiate(on(backend), call)
    expected, _ = differentiate(on("torch"), call, seeds, wide=True)
    assert_near(results["beta"], expected["beta"], torch.bfloat16)


@quick_on_triton()
def test_betas_gradient_survives_a_dv_below_float16s_range(backend):
    call = make_call((1, 40, 2, 16, 16), torch.float16, beta=1, decay="token", state=False)
    call["beta"], seeds = torch.full_like(call["beta"], 0.07), {"out": call["v"].flip(1) * 1e-4}
    results, _ = differentiate(on(backend), call, seeds)
    expected, _ = differentiate(on("torch"), call, seeds, wide=True)
    assert_near(results["beta"], expected["beta"], torch.float16, times=2)


def test_a_key_that_flips_the_state_at_every_token(backend):
    """Nothing damps the rounding of the chunk's system, so the kernels refine its inverse."""
    call = make_call((1, 64, 8, 32, 32), torch.bfloat16, beta=1, state=False)
    call |= {"k": call["k"][:, [0] * 64], "beta": torch.full_like(call["beta"], 2)}
    assert_near(on(backend)(**call)[0], reference.linear_attention(**call)[0])


@quick_on_triton()
@pytest.mark.parametrize("beta", [0.0, 2.0])
def test_the_ends_of_betas_range(backend, beta):
    call = make_call(SHAPE, beta=1, decay="token")
    assert_matches(on(backend), call | {"beta": torch.full_like(call["beta"], beta)})


@quick_on_triton()
@every_dtype
@pytest.mark.parametrize("size", [1e-3, 300.0])
def test_qk_l2norm_of_very_short_and_very_long_vectors(backend, dtype, size):
    call = make_call((1, 70, 1, 24, 12), dtype, beta=1, decay="token", qk_l2norm=True, group=2)
    assert_matches(on(backend), call | {name: call[name] * size for name in "qk"})


@quick_on_triton()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
def test_a_decay_can_damp_keys_that_are_too_long(backend, dtype):
    """Undecayed, such a chunk's system would overflow."""
    call = make_call((1, 70, 1, 16, 16), dtype, beta=1, decay="token")
    call |= {"k": call["k"][:, [0] * 70] * 3, "beta": torch.ones_like(call["beta"])}
    call["log_decay"] -= 4
    assert_near(on(backend)(**call)[0], reference.linear_attention(**call)[0])


@quick_on_triton()
@pytest.mark.parametrize("group", [4, 5, 8])
def test_groups_that_one_program_takes_whole_or_not(backend, group):
    options = {"beta": 1, "decay": "token", "qk_l2norm": True, "offsets": [0, 3, 66]}
    assert_matches(
        on(backend), make_call((1, 70, 2, 16, 16), torch.bfloat16, group=group, **options)
    )


def test_small_betas_dont_underflow_float16(backend):
    call = make_call((1, 64, 1, 128, 16), torch.float16, beta=2e-4, state=False, qk_l2norm=True)
    call["v"] *= 100
    assert_near(on(backend)(**call)[0], reference.linear_attention(**call)[0])


@quick_on_triton("-inf-bfloat16-triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
@pytest.mark.parametrize("strong", [-20.0, -1e4, -torch.inf])
def test_strong_decay(backend, dtype, strong):
    call = make_call(SHAPE, dtype, beta=1, decay="token")
    call["log_decay"][0, [5, 64, 100]] = strong
    call["log_decay"][1, :, 0] = strong
    assert_matches(on(backend), call)


@quick_on_triton("-25.0-float16-triton")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize("strong", [-12.0, -25.0])
def test_the_gradient_of_a_state_that_the_first_token_all_but_erases(backend, dtype, strong):
    call = make_call((1, 70, 1, 16, 16), dtype, beta=1, decay="token")
    call["log_decay"][:, 0] = strong
    assert_matches(on(backend), call)


@quick_on_triton()
def test_layouts_and_narrow_gates(backend):
    call = make_call(SHAPE, torch.bfloat16, beta=1, decay="token", group=2)
    call |= {name: call[name].bfloat16() for name in ("beta", "log_decay")}

    def head_first(initial_state, **tokens):
        swapped = {name: x.transpose(1, 2).contiguous() for name, x in tokens.items()}
        out, state = on(backend, head_first=True)(**swapped, initial_state=initial_state)
        return out.transpose(1, 2), state

    assert_matches(head_first, call)


@quick_on_triton()
def test_pieces_equal_one_call(backend):
    def in_pieces(initial_state, **tokens):
        outs, state = [], initial_state
        for piece in (slice(0, 1), slice(1, 3), slice(3, 70), slice(70, 71)):
            out, state = on(backend)(
                **{n: x[:, piece] for n, x in tokens.items()}, initial_state=state
            )
            outs.append(out)
        return torch.cat(outs, dim=1), state

    assert_matches(in_pieces, make_call((1, 71, 2, 16, 16), beta=2, decay="token"))


@quick_on_triton()
def test_every_run_gives_the_same_bits(backend):
    call = make_call(SHAPE, torch.bfloat16, beta=1, decay="head", group=2)
    first, seeds = differentiate(on(backend), call)
    again, _ = differentiate(on(backend), call, seeds)
    assert all(torch.equal(first[name], again[name]) for name in first)


@quick_on_triton("None-triton")
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 70]], ids=short_id)
def test_the_kept_wy_buffer_is_defined_and_changes_no_gradient(backend, offsets):
    call = make_call((1, 70, 1, 16, 16), torch.bfloat16, beta=1, state=False, offsets=offsets)
    *qkv, beta = (call[name] for name in ("q", "k", "v", "beta"))
    options = {"cu_seqlens": call.get("cu_seqlens"), "beta": beta}
    ops = torch.ops.safeops
    forward = partial(ops.linear_attention, *qkv, None, None, False, False, backend, **options)
    out, *_, systems = forward(keep_systems=True)
    assert torch.equal(out, forward()[0])
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills what is left empty
    try:
        assert torch.equal(forward(keep_systems=True)[3], systems)
    finally:
        torch.use_deterministic_algorithms(False)
    backward = partial(
        ops.linear_attention_backward, out, None, *qkv, None, None, False, backend, **options
    )
    assert all(map(torch.equal, backward(systems=systems), backward()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beta": 0.5}, TypeError, "beta must be a tensor"),
        (
            {"beta": randn(2)},
            ValueError,
            r"beta must be \[batch, time, value_heads\] = \[1, 3, 2\]",
        ),
        ({"normalize": True}, ValueError, "can't go with normalize"),
    ],
)
def test_bad_input(backend, change, error, message):
    with pytest.raises(error, match=message):
        linear_attention(
            **make_call((1, 3, 2, 8, 8), beta=1, state=False) | change, backend=backend
        )
