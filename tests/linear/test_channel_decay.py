"""A decay for each key channel: GLA, and with beta, KDA."""

import pytest
import torch
from torch.nn.functional import softplus

from safeops.linear import reference
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, assert_near, randn, short_id
from tests.linear.cases import (
    assert_matches,
    assert_matches_when_long,
    differentiate,
    make_call,
    on,
    quick_on_triton,
    split_delta_rule,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
both_rules = pytest.mark.parametrize("beta", [None, 2], ids=["gla", "kda"])
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
# The interpreter is slow. On a GPU, these sizes reach Hopper's kernel.
SIZES = (128, 128) if DEVICE == "cuda" else (16, 16)
HEADS = 4 if DEVICE == "cuda" else 1


def make(length, dtype=torch.float32, batch=1, **options):
    options.setdefault("qk_l2norm", options.get("beta") is not None)
    return make_call((batch, length, HEADS, *SIZES), dtype, decay="channel", **options)


def test_each_channel_keeps_its_own_share(backend):
    k = v = torch.ones(1, 20, 1, 4, device=DEVICE)
    kept = torch.tensor([1, 0.5, 0.25, 0], device=DEVICE)
    _, state = on(backend)(k, k, v, log_decay=kept.log().expand_as(k))
    assert_near(state[0, 0, :, 0], torch.tensor([20, 2 - 2**-19, 4 / 3, 1], device=DEVICE))


@quick_on_triton()
@both_rules
def test_equal_channels_are_a_decay_for_each_token(backend, beta):
    call = make(70, beta=beta)
    shared = call["log_decay"][..., :1]
    results = on(backend)(**call | {"log_decay": shared.expand_as(call["log_decay"])})
    expected = reference.linear_attention(**call | {"log_decay": shared[..., 0]})
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted)


@quick_on_triton("*kda-bfloat16-triton", "*gla-float16-triton")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@both_rules
def test_values_and_gradients(backend, beta, dtype):
    options = {"beta": beta, "group": 2, "scale": 0.3, "offsets": [0, 3, 3, 70]}
    assert_matches(on(backend), make(75, dtype, **options))


@quick_on_triton()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_id)
def test_normalize(backend, dtype):
    call = make(75, dtype, normalize=True, qk_l2norm=True, offsets=[0, 3, 3, 70], eps=0.0)
    call["v"] += 8
    assert_matches(on(backend), call)


@quick_on_triton("kda-1-triton")
@pytest.mark.parametrize("length", [0, 1, 8, 9, 65])
@both_rules
def test_lengths(backend, beta, length):
    assert_matches(on(backend), make(length, batch=2, beta=beta))


@quick_on_triton()
@pytest.mark.parametrize("sizes", [(1, 3), (100, 60), (130, 1)], ids=short_id)
def test_head_sizes(backend, sizes):
    assert_matches(on(backend), make_call((1, 40, 1, *sizes), beta=1, decay="channel"))


@quick_on_triton("gla--inf-bfloat16-triton", "kda--inf-bfloat16-triton")
@both_widths
@pytest.mark.parametrize("strong", [-1.0, -2.5, -5.0, -20.0, -1e4, -torch.inf])
@both_rules
def test_any_decay_beside_none(backend, beta, strong, dtype):
    """Channel by channel, or those that keep all would hide the others.

    In bfloat16, each of these decays merges another number of levels.
    """
    call = make(70, dtype, beta=beta, qk_l2norm=False)
    call["log_decay"][..., 0::4], call["log_decay"][..., 1::4] = 0, strong
    call["log_decay"][:, [5, 31, 64], :, 2::4] = strong
    results, seeds = differentiate(on(backend), call)
    expected, _ = differentiate(reference.linear_attention, call, seeds, wide=True)
    for name, result in results.items():
        axis = {"q": 3, "k": 3, "log_decay": 3, "initial_state": 2, "final_state": 2}.get(name)
        for first in range(1 if axis is None else 4):
            pair = result, expected[name]
            pair = pair if axis is None else [x.movedim(axis, 0)[first::4] for x in pair]
            assert_near(*pair, dtype, times=1 + (name in ("log_decay", "beta")), name=name)


@quick_on_triton()
@both_rules
def test_a_gate_that_forgets_all_lets_nothing_through(backend, beta):
    call = make(70, torch.bfloat16, beta=beta)
    call["log_decay"][:, 21] = -torch.inf
    first = on(backend)(**call)
    call["v"][:, :21] *= 1e20
    call["initial_state"] *= 1e20
    again = on(backend)(**call)
    assert torch.equal(first[0][:, 21:], again[0][:, 21:])
    assert torch.equal(first[1], again[1])


@quick_on_triton()
@both_rules
def test_a_rate_behind_each_channels_decay(backend, beta):
    """Its gradient sums those of all tokens, each times its gate, and any error that they share."""
    rates = torch.tensor([8, 1.2, 0.05], device=DEVICE)
    length = 4096 if DEVICE == "cuda" else 128
    call = make_call((1, length, 3, *SIZES), torch.bfloat16, beta=beta, qk_l2norm=True)
    call["log_decay"] = -rates[:, None] * softplus(randn(1, length, 3, SIZES[0]))
    results, seeds = differentiate(on(backend), call)
    expected, _ = differentiate(on("torch"), call, seeds, wide=True)
    found = [(x["log_decay"] * call["log_decay"]).sum(1)[0] for x in (results, expected)]
    for ours, exact in zip(*found, strict=True):
        assert_near(ours, exact, torch.bfloat16, times=2)


@quick_on_triton()
@both_widths
@pytest.mark.parametrize("beta", [0.0, 1e-6, 0.05, 2.0])
def test_the_ends_of_betas_range(backend, beta, dtype):
    call = make(70, dtype, beta=1)
    call["log_decay"] *= 40
    assert_matches(on(backend), call | {"beta": torch.full_like(call["beta"], beta)})


@quick_on_triton()
@both_widths
@pytest.mark.parametrize(("distinct", "beta"), [(1, 1.0), (3, 0.99)])
def test_repeated_keys(backend, dtype, distinct, beta):
    call = make(130, dtype, beta=1)
    call["k"] = call["k"][:, torch.randint(distinct, (130,))]
    assert_matches(on(backend), call | {"beta": torch.full_like(call["beta"], beta)})


@quick_on_triton()
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_merged_levels_leave_room_for_q_and_k(backend, size):
    call = make(64, torch.bfloat16, state=False)
    call["log_decay"][:] = -1.38  # so that half of a chunk decays by nearly 2⁶⁴
    assert_matches(on(backend), call | {"q": call["q"] * size, "k": call["k"] / size})


@quick_on_triton()
@both_rules
def test_layouts_and_narrow_gates(backend, beta):
    call = make(70, torch.bfloat16, batch=2, beta=beta, group=2)
    call["log_decay"] = call["log_decay"].bfloat16()

    def head_first(initial_state, qk_l2norm, **tokens):
        swapped = {name: x.transpose(1, 2).contiguous() for name, x in tokens.items()}
        swapped["log_decay"] = swapped["log_decay"].mT.contiguous().mT
        attend = on(backend, head_first=True, qk_l2norm=qk_l2norm)
        out, state = attend(**swapped, initial_state=initial_state)
        return out.transpose(1, 2), state

    assert_matches(head_first, call)


@quick_on_triton()
def test_a_decay_that_needs_no_gradient(backend):
    call = make(70, torch.bfloat16, beta=1)
    fixed = {"log_decay": call.pop("log_decay")}
    assert_matches(on(backend, **fixed), call, exact=on("torch", **fixed))


@quick_on_triton()
@both_rules
def test_what_no_sequence_covers_is_not_read(backend, beta):
    call = make(70, torch.bfloat16, beta=beta, offsets=[0, 0, 20, 33])
    expected, seeds = differentiate(on(backend), call)
    for name in {"q", "k", "v", "log_decay", "beta"} & call.keys():
        call[name][:, 33:] = torch.nan
    results, _ = differentiate(on(backend), call, seeds)
    assert all(map(torch.equal, results.values(), expected.values()))
    assert not results["log_decay"][:, 33:].any()


@quick_on_triton()
def test_bad_offsets_give_nan_on_a_gpu(backend, monkeypatch):
    monkeypatch.setattr("safeops.linear.ops.check_offsets", lambda *_: None)
    call = make(70, torch.bfloat16, beta=1, offsets=[0, 2**30, 60])
    assert all(x.isnan().all() for x in differentiate(on(backend), call)[0].values())


@quick_on_triton("gla-bfloat16-triton")
@both_widths
@pytest.mark.parametrize("beta", [None, 0.1], ids=["gla", "kda"])
def test_time_split_with_one_channel_that_never_forgets(backend, beta, dtype, monkeypatch):
    if backend == "triton":
        split_delta_rule(monkeypatch, 2, 2)
    call = make(200 if dtype == torch.bfloat16 else 100, dtype, beta=beta)
    call["log_decay"] -= 4
    call["log_decay"][..., 3] = 0
    assert_matches_when_long(on(backend), call)


def test_time_split_keeps_a_state_that_moves_between_channels(backend, monkeypatch):
    """Every channel is cleared at some token, but a write has moved what one held to the other."""
    if backend == "triton":
        split_delta_rule(monkeypatch, 1)
    call = make_call((1, 70, 1, 16, 16), beta=0.0, decay="channel", state=False)
    call["log_decay"][:] = 0
    call["beta"][:, [0, 35]] = 1
    call["log_decay"][:, 34, :, 1:] = call["log_decay"][:, 36, :, 0] = -torch.inf
    call["v"][:, 35] = 0
    for result, wanted in zip(on(backend)(**call), reference.linear_attention(**call), strict=True):
        assert wanted[:, -1].any()
        assert_near(result, wanted)
