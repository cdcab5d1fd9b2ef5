"""Random calls of linear_attention, and their comparison with float64."""

from functools import partial

import pytest
import torch

from safeops import linear_attention
from safeops.linear import reference
from tests.helpers import DEVICE, assert_near, randn

DIFFERENTIABLE = ("q", "k", "v", "initial_state", "log_decay", "beta")
EVERYTHING = {"decay": "token", "normalize": True, "qk_l2norm": True, "group": 2}


def quick_on_triton(*patterns):
    """The PyTorch path's cases are all quick. The interpreter is slow, so of its only these are."""
    return pytest.mark.quick_cases("*torch*", *patterns)


def make_call(
    shape,
    dtype=torch.float32,
    *,
    decay=None,
    beta=None,
    group=1,
    offsets=None,
    state=True,
    **options,
):
    """Keyword arguments for shape = (batch, time, heads, key_dim, value_dim).

    decay is None, "head", "token" or "channel". With normalize, q, k and z are positive, as feature
    maps make them: a denominator near zero would magnify any rounding without bound. And
    one head's decay has one number as its gradient, which may cancel by chance: use several.
    beta is the largest that it may be. With it, keys have length 1 unless they will be normalised.
    """
    batch, length, heads, key_dim, value_dim = shape
    normalize, wide = options.get("normalize", False), torch.promote_types(dtype, torch.float32)
    q, k = (randn(batch, length, heads, key_dim, dtype=dtype) for _ in range(2))
    call = {"q": q.abs(), "k": k.abs()} if normalize else {"q": q, "k": k}
    call["v"] = randn(batch, length, heads * group, value_dim, dtype=dtype)
    if state:
        count = batch if offsets is None else len(offsets) - 1
        initial = randn(count, heads * group, key_dim, value_dim + normalize, dtype=wide)
        initial[..., value_dim:].abs_()
        call["initial_state"] = initial
    if decay is not None:
        axes = {"head": slice(2, 3), "token": slice(3), "channel": slice(4)}[decay]
        sizes = (batch, length, heads * group, key_dim)[axes]
        call["log_decay"] = -randn(*sizes, dtype=wide).abs() / 32
    if beta is not None:
        call["beta"] = beta * randn(batch, length, heads * group, dtype=wide).sigmoid()
        if not options.get("qk_l2norm"):
            call["k"] = torch.nn.functional.normalize(k.to(wide), dim=3).to(dtype)
    if offsets is not None:
        call["cu_seqlens"] = torch.tensor(offsets, device=DEVICE)
    return call | options


def on(backend, **options):
    return partial(linear_attention, **{"output_final_state": True, "backend": backend} | options)


def differentiate(function, call, seeds=None, *, wide=False):
    """Out, the final state and each input's gradient by name; and the seeds that gave them."""
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_()
        for name, x in call.items()
        if name in DIFFERENTIABLE
    }
    results = dict(zip(("out", "final_state"), function(**call | leaves), strict=True))
    if seeds is None:
        seeds = {name: torch.randn_like(x) for name, x in results.items() if x is not None}
    used = [name for name in seeds if results[name].requires_grad]
    gradients = torch.autograd.grad(
        [results[name] for name in used],
        list(leaves.values()),
        [seeds[name].to(results[name].dtype) for name in used],
        materialize_grads=True,
    )
    results = {name: results[name].detach() for name in seeds}
    return results | dict(zip(leaves, gradients, strict=True)), seeds


def assert_matches(function, call, exact=reference.linear_attention):
    """Out, the final state, and the gradients that both send to every input."""
    results, seeds = differentiate(function, call)
    expected, _ = differentiate(exact, call, seeds, wide=True)
    dtype = call["v"].dtype
    assert results["out"].dtype == dtype
    if "final_state" in results:
        assert results["final_state"].dtype == torch.promote_types(dtype, torch.float32)
    for name, result in results.items():
        assert_near(
            result, expected[name], dtype, times=1 + (name in ("log_decay", "beta")), name=name
        )
    return results


def assert_matches_when_long(function, call):
    """Against the PyTorch path in float64, which other tests hold to the reference."""
    return assert_matches(function, call, exact=on("torch"))


def split_every(monkeypatch, tokens, interval=None, block_v=256):
    """Make the kernels split time, and store checkpoints, where a test can afford to reach."""
    from safeops_kernels.linear import configs

    def schedule(_, config, *__):
        return configs.Schedule(config._replace(block_v=min(block_v, config.block_v)), tokens)

    monkeypatch.setattr(configs, "schedule", schedule)
    if interval is not None:
        monkeypatch.setattr(configs, "CHECKPOINT_INTERVAL", interval)


def split_delta_rule(monkeypatch, chunks, parts=1):
    """The same for the delta rule, whose segments are whole chunks."""
    from safeops_kernels.delta import configs

    chosen = configs.schedule

    def schedule(gpu, job):
        tokens = chunks * configs.choose(gpu, job.dtype, job.key_dim).chunk
        return chosen(gpu, job)._replace(segment_length=min(tokens, job.length), parts=parts)

    monkeypatch.setattr(configs, "schedule", schedule)
