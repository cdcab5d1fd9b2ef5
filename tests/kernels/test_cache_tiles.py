"""Every tile configuration of the KV cache's kernels."""

from unittest import mock

import pytest
import torch

from safeops_kernels.limits import kv_obstacle
from tests.cache.mirror import Mirror, span
from tests.helpers import (
    DEVICE,
    KERNEL_DTYPES,
    needs_triton,
    randn,
    short_id,
)

pytestmark = needs_triton
SIZES = {str(size): {"head_dim": size} for size in (64, 128, 256, 512)} | {
    "192": {"head_dim": 192, "value_dim": 128},
    "576": {"head_dim": 576, "value_dim": 512},
    "latent": {"head_dim": 576, "value_dim": 512, "latent": True},
    "latent288": {"head_dim": 288, "value_dim": 256, "latent": True},
}
ON_ANY_DEVICE = ("64", "128", "256", "192", "latent")
every_size = pytest.mark.parametrize(
    "size", [pytest.param(x, marks=[pytest.mark.cuda] * (x not in ON_ANY_DEVICE)) for x in SIZES]
)
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)


CACHE_KINDS = {
    "plain": {},
    "paged": {"page_size": 16},
    "fp8": {"fp8": True},
    "ring": {"window": 520, "ring": 560},
    "everything": {"page_size": 16, "window": 520, "fp8": True},
}


@pytest.mark.quick_cases("large-*-bfloat16-64")
@every_size
@every_dtype
@pytest.mark.parametrize("splits", [1, 4], ids=["whole", "split"])
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.cuda] * (k != "plain")) for k in CACHE_KINDS]
)
def test_cache(play_gpu, size, dtype, splits, kind, monkeypatch):
    from safeops_kernels.cache import attention, configs

    play_gpu(16)
    monkeypatch.setattr(configs, "MAX_SPLITS", splits)
    merge = mock.MagicMock(
        **{"__getitem__.side_effect": attention.kv_attention_combine.__getitem__}
    )
    monkeypatch.setattr(attention, "kv_attention_combine", merge)
    options = {"group": 4, "dtype": dtype, "device": DEVICE, "backend": "triton"}
    start = 600 if DEVICE == "cuda" else 130
    mirror = Mirror(1, 640, 2, **SIZES[size], **options, **CACHE_KINDS[kind])
    if obstacle := kv_obstacle(mirror.cache.keys, mirror.cache.value_dim, dtype, 1):
        pytest.skip(obstacle)
    mirror.fill(start)
    scoring = {"softcap": 2.0, "sinks": randn(8)} if kind == "everything" else {}
    mirror.step([span(start, 9, left=1)], **scoring)
    mirror.step([[start + 9]], **scoring)
    assert merge.__getitem__.call_count == (0 if splits == 1 else 2)
    if size == "latent":  # which has a third tile, between those for decode and prefill
        mirror.step([span(start + 10, 7)], **scoring)
    if splits == 1 and dtype != torch.float32:  # A prefill that fills the GPU has its own tiles.
        play_gpu(1)
        monkeypatch.setattr(configs, "TMA_KEYS", 40)
        mirror.step([span(start - 20, 31, left=9)], **scoring)


@pytest.mark.parametrize(
    ("size", "options", "scoring", "packed"),
    [
        (40, {}, {"softcap": 2.0}, True),
        (64, {"window": 140}, {}, False),
        (64, {}, {"scale": -0.1}, False),
        (80, {"value_dim": 48}, {}, False),
        (80, {"value_dim": 64, "latent": True}, {}, True),
        (60, {}, {}, False),  # whose strides TMA can't take
    ],
    ids=short_id,
)
def test_a_prefill_that_fills_the_gpu(size, options, scoring, packed, monkeypatch):
    """Slots past each sequence's end hold NaN, and lie in the blocks that TMA copies."""
    from safeops_kernels.cache import configs

    monkeypatch.setattr(configs, "FULL_GPU_ROWS", 0)
    monkeypatch.setattr(configs, "TMA_KEYS", 1)
    options = options | {"group": 3, "dtype": torch.float16, "device": DEVICE, "backend": "triton"}
    mirror = Mirror(2, 400, 1, size, **options).fill(200)
    mirror.step([span(200, 100), span(3, 90, left=7, right=3)], packed=packed, **scoring)
