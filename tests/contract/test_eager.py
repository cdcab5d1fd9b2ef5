"""An eager call skips the dispatcher only where nothing could tell the difference."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from safeops import KVCache, StateCache, linear_attention
from tests.helpers import BACKENDS, DEVICE, assert_near, randn

OP = torch.ops.safeops.kv_write_attend.default


def step(x, backend="auto"):
    return KVCache(1, 4, 1, 16, device=x.device, backend=backend)(
        x, x, x, torch.arange(3, device=x.device)
    )


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_op(base):
    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **kwargs or {})

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    seen = []
    with type("Watch", (base,), {hook: watch})():
        step(randn(1, 3, 1, 16))
    assert seen.count(OP) == 1


def test_a_profile_names_the_op():
    with torch.autograd.profiler.profile() as profile:
        step(randn(1, 3, 1, 16))
    assert "safeops::kv_write_attend" in {event.name for event in profile.function_events}


def test_meta_tensors_get_the_fake():
    assert step(torch.empty(1, 3, 1, 16, device="meta")).is_meta


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lazily_negated_view_is_read_as_its_values(backend):
    x = torch.randn(1, 3, 1, 16, dtype=torch.complex64, device=DEVICE).conj().imag
    assert x.is_neg()
    assert_near(step(x, backend), step(x.resolve_neg(), backend))


def test_autograd_notices_a_write_to_a_buffer_that_it_saved():
    cache, x = KVCache(1, 4, 1, 16, device=DEVICE), randn(1, 3, 1, 16)
    loss = (cache.keys * randn(16).requires_grad_()).sum()
    cache.write(x, x, torch.arange(3, device=DEVICE))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", BACKENDS)
def test_batched_gradients(backend):
    x = randn(1, 3, 1, 16)
    out, _ = linear_attention(q := x.clone().requires_grad_(), x, x, backend=backend)
    seeds = randn(4, *out.shape)
    (batched,) = torch.autograd.grad(out, q, seeds, retain_graph=True, is_grads_batched=True)
    for seed, result in zip(seeds, batched, strict=True):
        assert_near(result, torch.autograd.grad(out, q, seed, retain_graph=True)[0])


@pytest.mark.parametrize("flag", ["no", [1]], ids=repr)
def test_a_flag_that_the_dispatcher_would_refuse_is_refused(flag):
    x = torch.ones(1, 3, 1, 16)
    with pytest.raises(TypeError, match="qk_l2norm must be a bool"):
        StateCache(1, 1, 16, 16)(x, x, x, torch.arange(3), qk_l2norm=flag)
    with pytest.raises(TypeError, match="normalize must be a bool"):
        linear_attention(x, x, x, normalize=flag)
