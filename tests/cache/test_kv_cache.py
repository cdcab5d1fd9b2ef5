import copy
import pickle

import numpy as np
import pytest
import torch

from safeops import CacheIndex, KVCache
from safeops.cache import reference
from tests.cache.mirror import for_random_sessions, poisoned, span
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, assert_near, randn, short_id


@pytest.fixture(
    params=[
        (DEVICE, "torch"),
        pytest.param((DEVICE, "triton"), marks=BACKENDS[1].marks),
        pytest.param(("cpu", "auto"), marks=pytest.mark.cuda),  # else the first is this one
    ],
    ids="-".join,
)
def make_cache(request):
    device, backend = request.param

    def make(*sizes, **options):
        return poisoned(KVCache(*sizes, device=device, backend=backend, **options))

    return make


def make_qkv(cache, batch, length, group=2):
    _, _, kv_heads, head_dim = cache.keys.shape
    like = {"dtype": cache.keys.dtype, "device": cache.keys.device}
    return [randn(batch, length, kv_heads * n, head_dim, **like) for n in (group, 1, 1)]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_step(cache, positions, rows=None, *, group=2, scale=None, qkv=None, dtype=torch.int64):
    """One call writes exactly what the reference does, and attends like it."""
    device = cache.keys.device
    positions = torch.tensor(positions, dtype=dtype, device=device)
    rows = None if rows is None else torch.tensor(rows, dtype=dtype, device=device)
    q, k, v = qkv or make_qkv(cache, *positions.shape, group)
    keys, values = cache.keys.clone(), cache.values.clone()

    out = cache(q, k, v, CacheIndex(positions, rows), scale=scale)

    rows = torch.arange(len(positions)) if rows is None else rows
    reference.write(keys, k, positions, rows)
    reference.write(values, v, positions, rows)
    assert_same(cache.keys, keys)
    assert_same(cache.values, values)
    assert out.dtype == q.dtype
    assert_near(out, reference.attend(keys, values, q, positions, rows, scale))
    assert not out[positions < 0].any()
    cache.check()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize(("kv_heads", "group", "head_dim"), [(2, 3, 60), (1, 1, 1)])
def test_prefill_then_decode(make_cache, dtype, kv_heads, group, head_dim):
    cache = make_cache(2, 300, kv_heads, head_dim, dtype=dtype)
    assert_step(cache, [span(0, 70), span(0, 33, left=30, right=7)], group=group)
    assert_step(cache, [[70], [33]], group=group)


@pytest.mark.quick_cases("*-torch")
def test_random_sessions(make_cache):
    """Rows come and go, roll back, idle, and mix long calls with single tokens."""

    @for_random_sessions(make_cache(1, 1, 1, 1).backend)
    def session(rng):
        cache, lengths = make_cache(4, 96, 2, 16), [0] * 4
        for _ in range(12):
            length = rng.choice([1, 1, 3, 40])
            rows, positions = rng.sample(range(4), rng.randint(1, 3)), []
            for row in rows:
                start = rng.choice([lengths[row], rng.randint(0, lengths[row])])
                count = min(rng.choice([length, rng.randint(0, length)]), 96 - start)
                left = rng.randint(0, length - count)
                positions.append(span(start, count, left, length - count - left))
                lengths[row] = start + count
            assert_step(cache, positions, rows, dtype=rng.choice([torch.int32, torch.int64]))

    session()


@pytest.mark.quick_cases("*-torch")
def test_long_sequences_up_to_the_last_slot(make_cache):
    cache = make_cache(1, 1100, 1, 16, dtype=torch.float16)
    assert_step(cache, [span(0, 500)], group=1)
    assert_step(cache, [span(500, 599, left=520)], group=1)
    assert_step(cache, [[1099]], group=1)
    assert_step(cache, [[0]], group=1)


def test_idle_sequences_may_name_any_row(make_cache):
    assert_step(make_cache(2, 8, 1, 16), [[-1], [0], [-5], [-1]], [1, 1, 99, -1])


def test_all_padding_writes_nothing(make_cache):
    assert_step(make_cache(2, 8, 1, 16), [[-1, -1], [-1, -1]])


@pytest.mark.parametrize("scale", [1.0, -0.5, 0.0])
def test_scale(make_cache, scale):
    assert_step(make_cache(1, 8, 1, 16), [span(0, 5)], scale=scale)


def test_any_strides(make_cache):
    cache = make_cache(2, 8, 2, 16).to(memory_format=torch.channels_last)
    q, k, v = make_qkv(cache, 2, 5)
    qkv = q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT, v[:1].expand_as(v)
    assert_step(cache, [span(0, 5), span(0, 4, right=1)], qkv=qkv)


def test_one_row_of_positions_serves_the_batch(make_cache):
    cache = make_cache(3, 8, 1, 16)
    q, k, v = make_qkv(cache, 2, 4)
    positions = torch.arange(4, device=q.device).repeat_interleave(2)[::2]
    cache.write(k, v, positions)
    expected = reference.attend(k, v, q, positions.expand(2, 4), torch.arange(2))
    assert_near(cache.attend(q, positions), expected)


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_no_tokens(make_cache, batch, length):
    cache = make_cache(2, 8, 1, 16)
    q, k, v = make_qkv(cache, batch, length)
    assert cache(q, k, v, torch.arange(length, device=q.device)).shape == q.shape
    assert cache.keys.isnan().all()


@pytest.mark.parametrize(("head_dim", "dtype"), [(16, torch.float64), (580, torch.float32)])
def test_past_the_kernels_limits(make_cache, head_dim, dtype):
    cache = make_cache(1, 8, 1, head_dim, dtype=dtype)
    if cache.backend == "triton":
        with pytest.raises(ValueError, match="backend='triton' can't run"):
            assert_step(cache, [span(0, 3)])
        cache.backend = "auto"
    assert_step(cache, [span(0, 3)])


def test_more_queries_than_the_kernels_count():
    q = torch.ones(1, device=DEVICE).expand(1, 2**28, 8, 1)
    positions = torch.full((1,), -1, device=DEVICE).expand(2**28)
    with pytest.raises(ValueError, match="queries a KV head"):
        KVCache(1, 8, 1, 1, device=DEVICE, backend="triton").attend(q, positions)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("needs_grad", [0, 1, 2], ids=["q", "k", "v"])
def test_forward_works_with_grad_and_backward_raises(make_cache, compiled, needs_grad):
    cache = make_cache(1, 8, 1, 16)
    q, k, v = qkv = make_qkv(cache, 1, 3)
    qkv[needs_grad].requires_grad_()
    positions = torch.arange(3, device=q.device)[None]
    out = (torch.compile(cache, fullgraph=True) if compiled else cache)(q, k, v, positions)
    assert_near(out, reference.attend(k, v, q, positions, torch.arange(1)))
    assert not cache.keys.requires_grad
    assert not cache.values.requires_grad
    with pytest.raises(RuntimeError, match="cache is for inference"):
        out.sum().backward()


def test_forward_mode_is_refused(make_cache):
    cache = make_cache(1, 8, 1, 16)
    q, k, v = make_qkv(cache, 1, 3)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda k: cache(q, k, v, torch.arange(3, device=q.device)), (k,), (k,))


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_can_be_written_from_the_cache_itself(make_cache, compiled):
    cache = make_cache(2, 8, 1, 16)
    keys, values = cache.keys.normal_().clone(), cache.values.normal_().clone()

    def swap(index):
        cache.write(cache.values[:, :5], cache.keys[:, :5], index)

    index = CacheIndex(
        torch.arange(5, device=keys.device), torch.tensor([1, 0], device=keys.device)
    )
    (torch.compile(swap, fullgraph=True) if compiled else swap)(index)
    assert_same(cache.keys[:, :5], values[:, :5].flip(0))
    assert_same(cache.values[:, :5], keys[:, :5].flip(0))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_to_empty_invents_no_fault(device, monkeypatch):
    model = torch.nn.Sequential(KVCache(np.int64(1), 8, 1, 16, device=device))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", lambda x, device: torch.ones_like(x, device=device))
        model.to_empty(device=DEVICE)
    assert_step(model[0], [span(0, 3)])


def test_autocast_converts_to_the_caches_dtype(make_cache):
    cache = make_cache(1, 8, 1, 16)
    q, k, v = make_qkv(cache, 1, 3)
    with torch.autocast(q.device.type, torch.bfloat16):
        assert_step(cache, [span(0, 3)], qkv=(q, k, v.bfloat16()))


def test_it_is_an_ordinary_module(make_cache):
    with torch.inference_mode():
        cache = make_cache(1, 8, 1, 16)
        assert_step(cache, [span(0, 3)])
    assert cache.state_dict() == {}
    for other in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache.bfloat16()):
        assert_step(other, [[3]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 3, 3, 8)}, ValueError, "heads a multiple of num_kv_heads=2"),
        ({"q": torch.ones(2, 4, 2, 8)}, ValueError, r"\[batch, time\] = \[2, 3\] like k"),
        ({"q": torch.ones(2, 3, 2, 8).half()}, TypeError, "q must be float32"),
        ({"k": torch.ones(2, 2, 3, 8)}, ValueError, r"k.transpose\(1, 2\)"),
        ({"v": torch.ones(2, 3, 2, 4)}, ValueError, "like k"),
        ({"v": torch.ones(2, 3, 2, 8, device="meta")}, ValueError, "v must be on cpu"),
        ({"scale": "1"}, TypeError, "scale must be a float"),
        ({"index": 0}, TypeError, "CacheIndex or a tensor"),
        ({"index": torch.arange(3.0)}, TypeError, "positions must be int32 or int64"),
        ({"index": torch.arange(2)}, ValueError, r"positions\[:, None\]"),
        ({"index": torch.arange(3, device="meta")}, ValueError, "positions must be on cpu"),
        ({"index": CacheIndex(torch.arange(3), torch.arange(3))}, ValueError, "rows must be"),
        ({"index": CacheIndex(torch.arange(3), [0, 1])}, TypeError, "rows must be a tensor"),
        (dict.fromkeys("qkv", torch.ones(3, 3, 2, 8)), ValueError, "has 2 rows, got a batch of 3"),
    ],
)
def test_bad_input_leaves_the_cache_as_it_was(change, error, message):
    cache = KVCache(2, 8, 2, 8)
    good = dict.fromkeys("qkv", torch.ones(2, 3, 2, 8)) | {"index": torch.arange(3)}
    with pytest.raises(error, match=message):
        cache(**good | change)
    assert not cache.keys.any()
    assert not cache.values.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"head_dim": 8.0}, TypeError, "head_dim must be an int"),
        ({"max_length": 2**31}, ValueError, "max_length must be at most"),
        ({"dtype": torch.int8}, TypeError, "dtype must be one of"),
        ({"backend": "scan"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_configuration(change, error, message):
    with pytest.raises(error, match=message):
        KVCache(**{"batch_size": 1, "max_length": 8, "num_kv_heads": 1, "head_dim": 8} | change)
