"""Every tile configuration that ships: a compiler can get one wrong and the others right."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from safeops import KVCache
from safeops_kernels import hardware
from tests.cache.test_kv_cache import assert_step, span
from tests.helpers import DEVICE, KERNEL_DTYPES, needs_triton, run_python, short_id
from tests.linear.test_linear_attention import assert_matches_reference, make_inputs, with_state

pytestmark = needs_triton
every_size = pytest.mark.parametrize("size", [64, 128, 256])
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)


@pytest.fixture(params=["large", "small"])
def play_gpu(request, monkeypatch):
    """Call it with a number of multiprocessors, to pick tiles as such a GPU would."""
    gpu = hardware.describe(torch.empty(0, device=DEVICE).device)
    if request.param == "small":
        gpu = gpu._replace(shared_memory=99 * 1024, generation=8)
    elif not gpu.fits_large_tiles:
        pytest.skip("this GPU uses the small tiles")
    return lambda count: monkeypatch.setattr(
        hardware, "describe", lambda device: gpu._replace(multiprocessors=count)
    )


@every_size
@every_dtype
def test_linear_attention(play_gpu, size, dtype):
    length = 333 if DEVICE == "cuda" else 66  # on a GPU, more chunks than pipeline stages
    for multiprocessors in (1, 2, 64) if DEVICE == "cuda" else (1,):  # each width of the state
        play_gpu(multiprocessors)
        assert_matches_reference(with_state("triton"), make_inputs(1, length, 1, size, size, dtype))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_linear_attention_with_partial_tiles(play_gpu, dtype):
    play_gpu(1)
    assert_matches_reference(with_state("triton"), make_inputs(2, 67, 2, 80, 20, dtype))


@every_size
@every_dtype
@pytest.mark.parametrize("multiprocessors", [1, 8], ids=["whole", "split"])
def test_cache(play_gpu, size, dtype, multiprocessors, monkeypatch):
    from safeops_kernels import cache_attend

    play_gpu(multiprocessors)
    merge = mock.MagicMock(**{"__getitem__.side_effect": cache_attend._merge.__getitem__})
    monkeypatch.setattr(cache_attend, "_merge", merge)
    cache = KVCache(1, 512, 2, size, dtype=dtype, device=DEVICE, backend="triton")
    start = 400 if DEVICE == "cuda" else 130
    for buffer in (cache.keys, cache.values):
        buffer.normal_()[:, start:] = torch.nan
    assert_step(cache, [span(start, 9, left=1)], group=4)
    assert_step(cache, [[start + 9]], group=4)
    assert merge.__getitem__.call_count == (0 if multiprocessors == 1 else 2)


@pytest.mark.parametrize("capability", [89, 90, 100])
def test_tiles_compile_and_fit_in_shared_memory(capability):
    """sm_89 has the least shared memory of the GPUs that use the small tiles."""
    script = Path(__file__).with_name("compile_offline.py")
    report = json.loads(run_python(script, str(capability)))
    assert {name for name, _ in report["used"]} == {
        *("_sweep", "_write", "_attend", "_merge", "_segment")
    }
    assert [(name, used) for name, used in report["used"] if used > report["limit"]] == []
