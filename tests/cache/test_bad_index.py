"""Sequence 0 is always good, and sequence 1 always bad."""

from importlib import import_module

import pytest
import torch

from safeops import CacheIndex, KVCache
from safeops.cache import masked, ops, reference
from tests.helpers import BACKENDS, DEVICE, assert_near, randn

CAPACITY = 256
CASES = {
    "past the end": ([[0, 1], [255, 256]], None, "below max_length=256"),
    "one token past the end": ([[0], [256]], None, "below max_length=256"),
    "wraps in int32": ([[0], [2**32]], None, "below max_length=256"),
    "largest int64": ([[0, 1], [2**63 - 1, -1]], None, "below max_length=256"),
    "skips": ([[0, 1], [0, 2]], None, "consecutive"),
    "repeats": ([[0, 1], [1, 1]], None, "consecutive"),
    "padding inside": ([[0, 1, 2], [0, -1, 1]], None, "consecutive"),
    "a hole": ([[0, 1, 2], [0, -1, 2]], None, "consecutive"),
    "row too large": ([[0], [0]], [0, 3], "a row from 0 to 2"),
    "row wraps in int32": ([[0], [0]], [0, 2**32], "a row from 0 to 2"),
    "negative row": ([[0], [0]], [0, -1], "a row from 0 to 2"),
    "shared row": ([[0] + [-1] * 9, [0] + [-1] * 9, [-1] * 9 + [1]], [0, 2, 2], "row of its own"),
}
pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.parametrize("case", CASES),
]


def prepare(case, backend, device):
    positions, rows, message = CASES[case]
    positions = torch.tensor(positions, device=device)
    index = CacheIndex(positions, None if rows is None else torch.tensor(rows, device=device))
    qkv = [randn(*positions.shape, 1, 16, device=device) for _ in range(3)]
    return KVCache(3, CAPACITY, 1, 16, device=device, backend=backend), qkv, index, message


@pytest.mark.parametrize("compiled", [False, True])
def test_the_cpu_raises_before_writing(case, backend, compiled):
    backend = backend if DEVICE == "cpu" else "auto"  # beside a GPU, Triton doesn't interpret
    cache, (q, k, v), index, message = prepare(case, backend, "cpu")
    with pytest.raises(IndexError, match=message):
        (torch.compile(cache, fullgraph=True) if compiled else cache)(q, k, v, index)
    with pytest.raises(IndexError, match=message):
        cache.attend(q, index)
    assert not cache.keys.any()
    assert not cache.values.any()


def test_the_gpu_drops_the_sequence_and_check_raises(case, backend, monkeypatch):
    if DEVICE == "cpu":  # take the GPU's paths, and skip the host's check

        def choose(kernel, *_):
            return masked if backend == "torch" else import_module(f"safeops_kernels.{kernel}")

        monkeypatch.setattr(ops, "_choose_path", choose)
        monkeypatch.setattr(ops, "_check_interpreted_index", lambda *_: None)
    cache, (q, k, v), index, message = prepare(case, backend, DEVICE)
    good, live = (index.positions[:1], torch.arange(1)), index.positions[1:] >= 0

    cache.write(k, v, index)
    for buffer, new in ((cache.keys, k), (cache.values, v)):
        expected = torch.zeros_like(buffer)
        reference.write(expected, new, *good)
        assert torch.equal(buffer, expected)
    with pytest.raises(IndexError, match=f"sequence [12] needed .*{message}"):
        cache.check()
    cache.check()  # reported once

    out = cache.attend(q, index)
    assert_near(out[:1], reference.attend(cache.keys, cache.values, q[:1], *good))
    assert out[1:][live].isnan().all()
    assert not out[1:][~live].any()
    with pytest.raises(IndexError, match=message):
        cache.check()
