"""Launches that reach every kernel and tile of the caches."""

from functools import partial
from unittest import mock

import torch

from safeops_kernels import limits
from safeops_kernels.args import Index, KVBuffers, NewKV, Pool, Progress, Query, StateStep
from safeops_kernels.cache import configs, launch
from safeops_kernels.cache.formats import FP8, STAMPS

KERNELS = {
    "cache_plan",
    "cache_plan_readers",
    "kv_append",
    "kv_attention",
    "kv_attention_combine",
    "kv_screen",
    "state_advance",
    "state_screen",
    "causal_conv_update",
}
DTYPES = {2: torch.bfloat16, 4: torch.float32}
VALUE_DIMS = {192: 128, 576: 512}  # of the keys that are taken in two parts
integers = partial(torch.empty, dtype=torch.int64)
flags = partial(torch.empty, dtype=torch.bool)


def launch_kv(
    size,
    dtype,
    length,
    *,
    paged=False,
    ring=False,
    packed=False,
    options=False,
    fp8=False,
    **values,
):
    """An append and an attention. `options` adds a window, softcap and sinks, and drops the stamps.

    It also adds an attention that stands alone, and the screening of several layers.
    `values` may have a `value_dim` and `latent`.
    """
    data = torch.empty(2, 16 if paged else 1024, 2, size, dtype=FP8 if fp8 else dtype)
    scales = torch.empty(2, 2, data.shape[1]).mT if fp8 else None
    held = integers(2, 1024) if ring else None
    window, ledger = 512 if options else None, integers(2, STAMPS + data.shape[1])
    q, value_dim = (
        torch.empty(1 if packed else 2, length, 8, size, dtype=dtype),
        values.get("value_dim", size),
    )
    buffers = KVBuffers(data, integers(1), None, scales, None, held, window, ledger, value_dim)
    new = NewKV(q[:, :, :2])
    if not values.get("latent"):
        buffers = buffers._replace(values=data[..., :value_dim], value_scales=scales, latent_dim=0)
        new = NewKV(new.k, new.k[..., :value_dim])
    index = Index(
        positions=integers(q.shape[:2]),
        rows=None if paged else integers(2),
        page_table=integers(2, 64) if paged else None,
        cu_seqlens=integers(3) if packed else None,
        stamps=None if options else integers(2, 2),
    )
    query = Query(q, 1.0, 30.0, q[0, 0, :, 0]) if options else Query(q, 1.0)
    launch.attend(buffers, index, new, query)
    if options:
        launch.attend(buffers, index, None, query)
        launch.screen_kv(buffers.pool._replace(ledger=None), index, (ledger,) * 3, flags(2, 3))


def launch_state(length, *, stamps=True, packed=False, size=128):
    """The screening of several layers, and a convolution."""
    x, history = torch.empty(1, length, 8 * size, dtype=torch.bfloat16), torch.empty(2, 3, 8 * size)
    index = Index(
        positions=integers(1, length),
        rows=integers(1),
        cu_seqlens=integers(2) if packed else None,
        stamps=integers(1, 2) if stamps else None,
    )
    pool, progress = Pool(2, limits.MAX_TOKENS, integers(1)), Progress(integers(2), integers(2))
    launch.screen_states(pool, index, (progress,) * 3, flags(1, 3))
    launch.convolve(StateStep(pool, index, progress), history, x, torch.empty(8 * size, 4), x)


def launch_all(capability):
    fp8 = capability >= 89
    launch_state(1)
    launch_state(1, stamps=False)
    launch_state(80, packed=True, size=64)
    launch_state(80, stamps=False, size=64)
    tiles = [(*size, False) for size in configs.LARGE_TILES]
    for itemsize, size, latent in tiles + [(*size, True) for size in configs.LATENT_TILES]:
        value_dim, dtype = VALUE_DIMS.get(size, size), DTYPES[itemsize]
        with mock.patch.object(limits, "device_obstacle", return_value=None):
            if limits.kv_obstacle(torch.empty(1, 1, 1, size), value_dim, dtype, 1):
                continue
        run = partial(launch_kv, size, dtype, value_dim=value_dim, latent=latent)
        # Pages and fp8 change a tile's shared memory. The other options don't.
        for length in (1, 8, 20) if latent else (1, 20):
            run(length)
            run(length, paged=True)
            if fp8:
                run(length, paged=True, fp8=True)
        for paged in (False, True) if capability == 90 else ():
            if (itemsize, size) in configs.FULL_GPU_TILES:
                run(configs.TMA_KEYS, paged=paged)
    for length in (1, 80):
        launch_kv(128, torch.float16, length, ring=True, options=True, fp8=fp8)
    launch_kv(64, torch.bfloat16, 1, paged=True, options=True)
    launch_kv(64, torch.bfloat16, 80, packed=True)
    launch_kv(64, torch.bfloat16, 4, packed=True, paged=True, options=True)
