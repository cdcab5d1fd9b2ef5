"""Gradients that are small differences of large sums stay within the bound in 16 bits."""

import pytest
import torch
from torch.nn.functional import elu, softplus

from safeops import linear_attention
from tests.helpers import BACKENDS, DEVICE, assert_near, randn, short_id
from tests.linear.cases import assert_matches_when_long, make_call, on, quick_on_triton, split_every

# Errors grow with the length, but the interpreter can afford only so much.
LENGTH, HEADS, SIZE = (16_384, 8, 128) if DEVICE == "cuda" else (512, 2, 16)
each_split = pytest.mark.parametrize("step", [LENGTH, LENGTH // 4], ids=["whole", "split"])
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@quick_on_triton("plain-whole-triton")
@each_split
@pytest.mark.parametrize(
    "options",
    [{}, {"decay": "token", "offsets": [0, 100, LENGTH - 9], "eps": 0.5}, {"decay": "head"}],
    ids=short_id,
)
def test_normalize_with_values_far_from_zero(backend, step, options, monkeypatch):
    if backend == "triton":
        split_every(monkeypatch, step)
    shape = (1, LENGTH, HEADS, SIZE, SIZE)
    call = make_call(shape, torch.bfloat16, normalize=True, state=False, **options)
    call["q"], call["k"] = (elu(torch.randn_like(call[name])) + 1 for name in "qk")
    call["v"] += 8 * torch.linspace(1, -2, SIZE, device=DEVICE)
    if "offsets" in options:
        call["v"][:, :100] *= -1  # so that no one mean would do
    assert_matches_when_long(on(backend), call)


@quick_on_triton()
@each_split
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_id)
def test_a_rate_behind_each_tokens_decay(backend, step, dtype, monkeypatch):
    """As Mamba-2 trains it. Its gradient sums those of all tokens, and any error they share."""
    if backend == "triton":
        split_every(monkeypatch, step)
    q, k, v, seed = randn(4, 1, LENGTH, 2 * HEADS, SIZE, dtype=dtype)
    steps = softplus(randn(1, LENGTH, 2 * HEADS) - 1)
    rates = torch.tensor([4, 0.25], device=DEVICE).repeat_interleave(HEADS)
    found = []
    for wide in (False, True):
        rate, *tokens = (x.double() if wide else x for x in (rates, q, k, v, seed))
        rate, chosen = rate.detach().requires_grad_(), "torch" if wide else backend
        out, _ = linear_attention(*tokens[:3], log_decay=-rate * steps, backend=chosen)
        found += torch.autograd.grad(out, rate, tokens[3])
    for ours, exact in zip(*(x.split(HEADS) for x in found), strict=True):
        assert_near(ours, exact, dtype, times=2)
