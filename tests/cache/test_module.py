"""A cache stays compile-safe however it was made, moved or copied."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from safeops import CacheIndex, KVCache
from tests.cache.mirror import FP8, Mirror, contents, span
from tests.helpers import DEVICE, short_id

KINDS = [
    {},
    {"page_size": 4},
    {"fp8": True, "window": 4, "ring": 8},
    {"value_dim": 8, "latent": True},
]


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = [
    copy.deepcopy,
    lambda cache: pickle.loads(pickle.dumps(cache)),
    saved_and_loaded,
    lambda cache: copy.deepcopy(cache).double().cpu().float().to(DEVICE),
]


@pytest.mark.parametrize("kind", KINDS, ids=short_id)
@pytest.mark.parametrize("used_in", [torch.inference_mode, torch.no_grad], ids=["inference", "not"])
def test_every_copy_reuses_the_first_graph_with_static_buffers(kind, used_in):
    counter = CompileCounterWithBackend("inductor")
    step = torch.compile(lambda cache, *call: cache(*call), fullgraph=True, backend=counter)
    for made_in in (torch.no_grad, torch.inference_mode):
        for make_copy in [lambda cache: cache, *COPIES]:
            with made_in():
                mirror = Mirror(1, 16, **kind, device=DEVICE).fill(9)
                cache = make_copy(mirror.cache)
            assert not any(buffer.is_inference() for buffer in cache.buffers())
            with used_in():
                call = *mirror.qkv(1, 1), mirror.index([[9]])
                out = step(cache, *call)
                mirror.keys, mirror.values = copy.deepcopy((mirror.keys, mirror.values))
                torch.testing.assert_close(out, mirror.step([[9]], qkv=call[:3]))
    assert counter.frame_count == 1

    inputs = counter.graphs[0].graph.find_nodes(op="placeholder")
    static = [n for n in inputs if n.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")]
    assert len(static) == len(list(cache.buffers()))


@pytest.mark.parametrize(
    "cast",
    [
        partial(torch.nn.Module.to, dtype=torch.bfloat16),
        partial(torch.nn.Module.type, dst_type=torch.float16),
        torch.nn.Module.double,
    ],
)
def test_a_cast_changes_no_fp8_storage(cast):
    mirror = Mirror(1, 16, fp8=True, window=4, ring=8, device=DEVICE).fill(9)
    before, addresses = contents(mirror.cache), [x.data_ptr() for x in mirror.cache.buffers()]
    cast(torch.nn.Sequential(mirror.cache))
    assert all(map(torch.equal, contents(mirror.cache), before))
    assert [x.data_ptr() for x in mirror.cache.buffers()] == addresses
    mirror.step([span(9, 2)])


def test_a_ring_from_the_meta_device_holds_nothing():
    mirror = Mirror(1, 16, fp8=True, window=4, ring=8, device=DEVICE)
    cache = KVCache(1, 8, 2, 16, window=4, ring=True, dtype=FP8, device="meta")
    mirror.cache = cache.to_empty(device=DEVICE)
    assert not any(x.any() for x in contents(cache))
    mirror.step([span(0, 3)])


def test_autograd_notices_a_write():
    cache, x = KVCache(1, 4, 1, 2), torch.ones(1, 1, 1, 2, requires_grad=True)
    loss = (cache.keys * x).sum()
    cache.write(x, x, torch.arange(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_backward_towards_sinks_raises():
    x, sinks = torch.ones(1, 1, 1, 2), torch.zeros(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="cache is for inference"):
        KVCache(1, 4, 1, 2)(x, x, x, torch.arange(1), sinks=sinks).sum().backward()


THREE, TABLE = torch.arange(3), torch.zeros(1, 2, dtype=torch.int64)
UNPAGED, PAGED = partial(KVCache, 1, 8, 1, 2), partial(KVCache.paged, 2, 4, 1, 2)


@pytest.mark.parametrize(
    ("make", "change", "error", "message"),
    [
        (PAGED, {}, ValueError, "needs an index with a page_table"),
        (UNPAGED, {"page_table": TABLE}, ValueError, "isn't paged"),
        (PAGED, {"page_table": TABLE[0]}, ValueError, r"\[sequences=1, width\]"),
        (PAGED, {"page_table": TABLE[:, :0]}, ValueError, "width of at least 1"),
        (PAGED, {"page_table": TABLE.float()}, TypeError, "page_table must be int32"),
        (PAGED, {"page_table": TABLE[:, :1].expand(1, 2**29)}, ValueError, "must span at most"),
        (UNPAGED, {"cu_seqlens": TABLE}, ValueError, r"\[sequences \+ 1\]"),
        (UNPAGED, {"cu_seqlens": THREE}, ValueError, "has 1 rows, got a batch of 2"),
        (UNPAGED, {"cu_seqlens": THREE, "rows": THREE}, ValueError, r"\[sequences\] = \[2\]"),
        (UNPAGED, {"softcap": 0}, ValueError, "softcap must be from"),
        (UNPAGED, {"softcap": torch.nan}, ValueError, "softcap must be from"),
        (UNPAGED, {"softcap": torch.ones(1)}, TypeError, "softcap must be a float"),
        (UNPAGED, {"sinks": torch.ones(2)}, ValueError, r"sinks must be \[heads\] = \[1\]"),
        (UNPAGED, {"sinks": [0.0]}, TypeError, "sinks must be a tensor"),
        (partial(UNPAGED, window=7, ring=True), {}, ValueError, "= 2 tokens a call, got 3"),
        (lambda: UNPAGED().to(FP8), {}, TypeError, "make it with dtype=torch.float8_e4m3fn"),
    ],
)
def test_bad_options_leave_the_cache_as_it_was(make, change, error, message):
    cache, x = make(), torch.ones(1, 3, 1, 2)
    scoring = {name: value for name, value in change.items() if name in ("softcap", "sinks")}
    index = CacheIndex(THREE, **{name: change[name] for name in change.keys() - scoring.keys()})
    with pytest.raises(error, match=message):
        cache(x, x, x, index, **scoring)
    assert not any(x.any() for x in contents(cache))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(UNPAGED, window=0), ValueError, "window must be at least 1"),
        (partial(UNPAGED, ring=True), ValueError, "needs a window"),
        (partial(UNPAGED, ring=True, window=9), ValueError, "at most max_length=8, got 9"),
        (partial(UNPAGED, ring=8, window=4), TypeError, "ring must be a bool"),
        (partial(UNPAGED, dtype=torch.float8_e5m2), TypeError, "dtype must be one of"),
        (partial(KVCache.paged, 0, 4, 1, 2), ValueError, "num_pages must be at least 1"),
        (lambda: PAGED().copy_rows(0, [0, 1]), ValueError, "repeat it"),
        (lambda: PAGED().copy_rows([0.0], [1]), TypeError, "source must be an int"),
        (lambda: PAGED().copy_rows(0, 1, length=-1), ValueError, "at least 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_to_empty_leaves_no_history_of_garbage():
    mirror = Mirror(1, 16, device=DEVICE).fill(9)
    torch.nn.Sequential(mirror.cache).to_empty(device=DEVICE)
    mirror.step([span(9, 2)])
