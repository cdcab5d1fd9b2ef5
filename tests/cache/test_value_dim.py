"""Values of another size than keys, and latent caches, whose values are part of their keys."""

import io
from functools import partial

import pytest
import torch

from safeops import KVCache
from safeops.cache import torch_host
from safeops_kernels.common import hardware
from tests.cache.mirror import FP8, Mirror, contents, span
from tests.helpers import DEVICE, assert_near, largest_allocation, needs_triton, randn, short_id

LATENT = {"value_dim": 64, "latent": True}
SHAPES = {
    "narrow": {"head_dim": 80, "value_dim": 64},
    "wide": {"head_dim": 24, "value_dim": 72},
    "latent": {"head_dim": 80, **LATENT},
    "odd_latent": {"head_dim": 75, "value_dim": 37, "latent": True},
    "whole_latent": {"head_dim": 24, "latent": True},
}
KINDS = {
    "plain": {},
    "paged": {"page_size": 5, "window": 20},
    "ring": {"window": 9, "ring": 48},
    "fp8": {"page_size": 16, "fp8": True, "dtype": torch.bfloat16},
}
every_shape = pytest.mark.parametrize("shape", SHAPES)


@pytest.mark.quick_cases("torch_*", "kernels-fp8-latent", "kernels-plain-narrow")
@every_shape
@pytest.mark.parametrize("kind", KINDS)
def test_prefill_decoding_and_packed_calls(path, kind, shape):
    mirror = Mirror(2, 80, **SHAPES[shape], **KINDS[kind], **path).fill(40)
    scoring = {"softcap": 0.7, "sinks": randn(4, device=mirror.device)}
    mirror.step([span(40, 20), span(0, 11, left=4, right=5)])
    mirror.step([[11], [60]], [1, 0], apart=True)
    mirror.step([span(61, 3), span(12, 1, left=1)], packed=True, tail=2, **scoring)


@pytest.mark.parametrize("shape", ["narrow", "latent"])
def test_pages_gathered_one_head_at_a_time(shape, monkeypatch):
    monkeypatch.setattr(torch_host, "MAX_GATHERED", 1)
    monkeypatch.setattr(torch_host, "_thread", type(torch_host._thread)())
    Mirror(2, 32, **SHAPES[shape], page_size=4, device="cpu").fill(9).step([span(9, 2)] * 2)


@pytest.mark.parametrize("shape", ["narrow", "wide", "latent"])
def test_a_prefill_on_the_cpu_never_holds_all_scores(shape):
    mirror = Mirror(1, 1024, 1, **SHAPES[shape], group=4, device="cpu")
    call = *mirror.qkv(1, 1024), torch.arange(1024)
    assert largest_allocation(lambda: mirror.cache(*call)) < 4 * 1024**2


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=short_id)
def test_a_latent_is_stored_once(dtype):
    cache = KVCache.paged(3, 16, 1, 576, value_dim=512, latent=True, dtype=dtype)
    assert cache.values is cache.value_scales is None
    assert sum(x.nbytes for x in cache.buffers()) < 1.03 * 3 * 16 * 576 * dtype.itemsize
    assert "value_dim=512, latent=True" in repr(cache)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", ["narrow", "latent"])
def test_copied_rows(path, shape, fp8):
    mirror = Mirror(2, 16, **SHAPES[shape], fp8=fp8, **path).fill(9)
    mirror.cache.copy_rows(0, 1, length=5)
    mirror.keys[1], mirror.values[1] = mirror.keys[0], mirror.values[0]
    mirror.step([[9], [5]])


def test_a_view_of_a_latent_cache_is_read_before_it_is_written(path):
    mirror = Mirror(2, 4, head_dim=80, **LATENT, **path).fill(4)
    cache, before = mirror.cache, mirror.cache.keys.clone()
    cache.write(cache.keys, None, mirror.index([span(0, 4)] * 2, [1, 0]))
    assert torch.equal(cache.keys, before.flip(0))


def test_a_launch_plan_is_not_shared_between_value_dims():
    """On a GPU, the third call with the same shapes repeats a plan."""
    for value_dim in 64, 48:
        mirror = Mirror(2, 8, 1, 80, value_dim=value_dim, latent=True, device=DEVICE)
        for position in range(4):
            mirror.step([[position]] * 2)


@every_shape
def test_a_call_without_tokens(path, shape):
    mirror = Mirror(2, 4, **SHAPES[shape], **path)
    out = mirror.cache(*mirror.qkv(2, 0), mirror.tensor([[], []]))
    assert out.shape == (2, 0, 4, mirror.cache.value_dim)


class Step(torch.nn.Module):
    """Calls each of a cache's ops."""

    def __init__(self, cache):
        super().__init__()
        self.cache = cache

    def forward(self, q, k, v, positions, rows):
        self.cache.write(k, v, positions)
        self.cache.copy_rows(rows, rows + 1, length=8)
        return self.cache.attend(q, positions) + self.cache(q, k, v, positions)


def exported(step, call):
    torch.export.save(torch.export.export(step, call), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compiled(step, call):
    return torch.compile(step, fullgraph=True)


@pytest.mark.quick_cases("exported-latent")
@pytest.mark.parametrize("shape", ["narrow", "latent"])
@pytest.mark.parametrize("transform", [exported, compiled])
@torch.no_grad()
def test_a_traced_step_keeps_its_state_and_copies_no_cache(transform, shape):
    mirror = Mirror(2, 2**12, **SHAPES[shape], device=DEVICE)
    step, rows = Step(KVCache(2, 2**12, 2, **SHAPES[shape], device=DEVICE)), mirror.tensor([0])
    traced = transform(step, (*mirror.qkv(1, 1), mirror.tensor([[0]]), rows))
    for position in range(3):
        qkv, positions = mirror.qkv(1, 1), mirror.tensor([[position]])
        assert_near(traced(*qkv, positions, rows), 2 * mirror.step([[position]], qkv=qkv))
    assert largest_allocation(partial(traced, *qkv, positions, rows)) < step.cache.keys.nbytes // 8


@needs_triton
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "message"),
    [(584, 512, "up to 576 for keys"), (576, 520, "512 for values"), (288, 256, "float32 head")],
)
def test_past_the_kernels_limits(head_dim, value_dim, message, monkeypatch):
    monkeypatch.setattr(hardware, "describe", lambda device: hardware.Hardware(4, 99 * 1024, 8))
    mirror = Mirror(1, 4, 1, head_dim, value_dim=value_dim, latent=True, device=DEVICE)
    mirror.step([span(0, 3)])
    mirror.cache.backend = "triton"
    with pytest.raises(ValueError, match=message):
        mirror.step([[3]])


def test_a_backward_through_a_latent_cache_raises():
    x = torch.ones(1, 1, 1, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="cache is for inference"):
        KVCache(1, 4, 1, 2, latent=True)(x.detach(), x, None, torch.arange(1)).sum().backward()


@pytest.mark.parametrize(
    ("options", "v", "error", "message"),
    [
        ({"value_dim": 2}, torch.ones(1, 1, 1, 4), ValueError, r"v must be \[1, 1, 1, 2\]"),
        ({}, None, TypeError, "Only a cache with latent=True takes None"),
        ({"latent": True}, torch.ones(1, 1, 1, 4), ValueError, "v must be None"),
    ],
)
def test_bad_values_leave_the_cache_as_it_was(options, v, error, message):
    cache, x = KVCache(1, 4, 1, 4, **options), torch.ones(1, 1, 1, 4)
    with pytest.raises(error, match=message):
        cache(x, x, v, torch.arange(1))
    assert not any(x.any() for x in contents(cache))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"value_dim": 0}, ValueError, "value_dim must be at least 1"),
        ({"value_dim": 2.0}, TypeError, "value_dim must be an int"),
        ({"latent": 2}, TypeError, "latent must be a bool"),
        ({"value_dim": 5, "latent": True}, ValueError, "at most head_dim=4, got 5"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        KVCache.paged(1, 4, 1, 4, **options)
