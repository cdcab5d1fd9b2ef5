"""Pages, windows, rings, packing, fp8, softcap and sinks, alone and together."""

import threading

import pytest
import torch

from safeops import CacheIndex, KVCache
from safeops.cache import reference, sdpa, torch_host
from tests.cache.mirror import FP8, Mirror, contents, for_random_sessions, span
from tests.helpers import KERNEL_DTYPES, assert_near, randn, short_id

KINDS = [
    {},
    {"window": 9},
    {"window": 9, "ring": 48},
    {"page_size": 16},
    {"page_size": 5, "window": 20},
    {"page_size": 1, "fp8": True},
    {"fp8": True, "window": 9, "ring": 48},
]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=short_id)


@pytest.mark.quick_cases("torch_*", "kernels-fp8=True,window=9,ring=48")
@every_kind
def test_random_sessions(path, kind):
    """Rows come and go, roll back and idle, in padded and packed calls with any scoring."""

    @for_random_sessions(path["backend"])
    def session(rng):
        mirror = Mirror(4, 120, **kind, **path).fill(60)
        lengths, furthest = [60] * 4, [60] * 4
        for _ in range(10):
            packed, length = rng.choice([False, True]), rng.choice([1, 1, 3, 30])
            rows, sequences = rng.sample(range(4), rng.randint(1, 3)), []
            for row in rows:
                back = rng.randint(min(max(furthest[row] - 39, 0), lengths[row]), lengths[row])
                start = rng.choice([lengths[row]] * 3 + [back, 0])
                count = min(rng.choice([length, rng.randint(0, length)]), 120 - start)
                left = rng.randint(0, length - count)
                right = rng.randint(0, 1) if packed else length - count - left
                sequences.append(span(start, count, left, right))
                if count:
                    lengths[row] = start + count
                    furthest[row] = max(furthest[row] * (start > 0), lengths[row])
            scoring = {
                "softcap": rng.choice([None, 0.7]),
                "sinks": rng.choice([None, 2 * randn(4, device=mirror.device)]),
            }
            tail = packed * rng.randint(0, 9)
            mirror.step(
                sequences,
                rows,
                packed=packed,
                tail=tail,
                apart=rng.choice([False, False, True]),
                **scoring,
            )

    session()


@pytest.mark.quick_cases("torch_*", "kernels-*-bfloat16")
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.parametrize("fp8", [False, True])
def test_every_dtype_with_every_option(path, dtype, fp8):
    options = {"page_size": 16, "window": 50, "fp8": fp8, "dtype": dtype}
    mirror = Mirror(2, 160, 1, 60, group=3, **options, **path)
    scoring = {"softcap": 2.0, "sinks": randn(3, dtype=dtype, device=mirror.device), "scale": 0.2}
    mirror.step([span(0, 100), span(0, 3, left=2)], packed=True, **scoring)
    mirror.step([[100], [3]], **scoring)


@pytest.mark.parametrize("kind", [{}, {"ring": 10}, {"page_size": 4}], ids=short_id)
def test_a_window_ends_exactly_at_its_edge(path, kind):
    """With equal scores, the output is the mean of the positions seen."""
    mirror = Mirror(1, 16, 1, 16, group=1, window=8, **kind, **path)
    for start, count in [(0, 3), (3, 3), (6, 3), (9, 1), (10, 1)]:
        q, k, v = mirror.qkv(1, count)
        v.copy_(mirror.tensor(span(start, count))[:, None, None])
        out = mirror.step([span(start, count)], qkv=(0 * q, k, v))
        means = [(max(p - 7, 0) + p) / 2 for p in span(start, count)]
        assert out[0, :, 0, 0].tolist() == pytest.approx(means)


@pytest.mark.quick_cases("torch_*", "kernels-65")
@pytest.mark.parametrize("window", [1, 63, 64, 65, 200, 2**30])
def test_a_long_prefill_with_a_window(path, window, monkeypatch):
    monkeypatch.setattr(sdpa, "QUERY_BLOCK", 70)
    mirror = Mirror(1, 500, 1, 16, group=1, window=window, dtype=torch.float16, **path)
    mirror.step([span(0, 260, left=3)])
    mirror.step([span(260, 140, left=130)], softcap=3.0)
    mirror.step([[400]], sinks=randn(1, device=mirror.device))


@pytest.mark.parametrize("kind", [{}, {"page_size": 4}], ids=short_id)
def test_nothing_below_the_window_is_read(path, kind):
    mirror = Mirror(1, 400, window=8, **kind, **path).fill(300)
    if mirror.table is None:
        mirror.cache.keys[:, :293] = mirror.cache.values[:, :293] = torch.nan
    else:
        mirror.table[:, : 293 // 4] = -1
    mirror.step([span(300, 40)])
    mirror.step([[300]])


def test_a_ring_goes_round_many_times(path):
    mirror = Mirror(2, 100, window=5, ring=7, **path)
    for start in range(0, 36, 3):
        mirror.step([span(start, 3), span(start // 3, 1, right=2)])


@pytest.mark.parametrize("start", [2**31 - 2, 2**62 - 4])
def test_a_ring_takes_huge_positions(path, start):
    cache = KVCache(1, 7, 1, 16, window=1, ring=True, **path)
    q, k, v = (randn(1, 4, 1, 16, device=path["device"]) for _ in range(3))
    assert_near(cache(q, k, v, torch.arange(start, start + 4, device=q.device)), v)
    assert torch.equal(cache.keys[0, start % 7], k[0, 0])
    cache.window = 4  # and looks back on them
    out = cache.attend(q[:, 3:], torch.tensor([start + 3], device=q.device))
    assert_near(out, reference.attend(k, v, q[:, 3:], torch.tensor([[3]]), torch.arange(1)))
    cache.check()


@pytest.mark.quick_cases("torch_*", "kernels-*page*")
@every_kind
@pytest.mark.parametrize("packed", [False, True])
def test_a_warm_up_with_padding_writes_nothing(path, kind, packed):
    mirror = Mirror(2, 64, **kind, **path)
    if mirror.table is not None:
        mirror.table.zero_()
    before = contents(mirror.cache)
    for length in (1, 3):
        mirror.step([[-1] * length] * 2, packed=packed, tail=2 * packed)
    assert all(map(torch.equal, contents(mirror.cache), before))


def test_packing_with_empty_sequences_and_none(path):
    mirror = Mirror(5, 64, **path)
    mirror.step([[], span(0, 3), [], span(0, 37), []], packed=True)
    mirror.step([], packed=True, tail=4)
    mirror.step([[], []], packed=True)


def test_a_long_prefill_packed_beside_decodes(path):
    mirror = Mirror(4, 320, 1, 16, page_size=16, dtype=torch.float16, **path).fill(20)
    mirror.step([[20], span(20, 290), [20], [7]], [3, 0, 2, 1], packed=True, tail=70)


def test_sequences_read_a_shared_prefix(path):
    mirror = Mirror(2, 32, page_size=4, **path).fill(8)
    mirror.table[1, :2] = mirror.table[0, :2]
    mirror.keys[1], mirror.values[1] = mirror.keys[0], mirror.values[0]
    mirror.step([[8], [8]])
    mirror.step([span(9, 2), span(8, 2)])


@pytest.mark.parametrize("sink", [-torch.inf, -80.0, 8.0])
def test_extreme_sinks(path, sink):
    mirror = Mirror(1, 512, 1, group=2, **path).fill(300)
    mirror.step([[300]], sinks=torch.tensor([sink, 0.0], device=mirror.device))


@pytest.mark.parametrize("softcap", [1e-6, 50, 1e12])
def test_extreme_softcaps(path, softcap):
    Mirror(1, 8, **path).step([span(0, 8)], softcap=softcap, scale=-1.0)


def test_index_tensors_of_any_strides_and_dtype(path):
    mirror = Mirror(3, 16, page_size=4, **path)
    make = mirror.index

    def awkward(*arguments):
        fields = {n: x for n, x in vars(make(*arguments)).items() if x is not None}
        return CacheIndex(**{n: torch.stack([x, x], -1).int()[..., 0] for n, x in fields.items()})

    mirror.index = awkward
    sinks = randn(8, device=mirror.device)[::2]
    mirror.step([span(0, 6), span(0, 9)], [2, 0], packed=True, sinks=sinks)


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1.0, 1e30])
def test_fp8_stores_the_nearest_values_at_any_size(path, size):
    cache = KVCache(1, 64, 2, 60, dtype=FP8, **path)
    k = size * randn(1, 64, 2, 60, device=path["device"]) ** 5  # reaches fp8's subnormals
    k[0, 0] = 0
    cache.write(k, -k, torch.arange(64, device=k.device))
    expected = reference.through_fp8(k)
    assert torch.equal(cache.keys.double() * cache.key_scales[..., None], expected)
    assert torch.equal(cache.values.double() * cache.value_scales[..., None], -expected)
    assert ((expected - k).abs() <= k.abs() / 16 + k.abs().amax(-1, keepdim=True) / 2**18).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_fp8_hides_no_nan_or_infinity(path, value):
    cache = KVCache(1, 4, 1, 16, dtype=FP8, **path)
    q, k, v = (randn(1, 1, 1, 16, device=path["device"]) for _ in range(3))
    v[..., 3] = value
    assert not cache(q, k, v, torch.arange(1, device=q.device))[..., 3].isfinite()


@pytest.mark.quick_cases("torch_*")
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 1 / 200), (torch.bfloat16, 1e-30), (torch.bfloat16, 1e30)],
    ids=short_id,
)
def test_fp8_attends_at_any_size(path, dtype, size, with_sinks):
    """The kernels multiply in float16, whose range is small."""
    mirror = Mirror(1, 300, 1, group=1, fp8=True, dtype=dtype, **path)
    q, k, v = mirror.qkv(1, 300)
    v[:, ::7] = 0
    scoring = {"sinks": randn(1, device=q.device)} if with_sinks else {}
    mirror.step([span(0, 300)], qkv=(q / size, k * size, v * size), **scoring)
    mirror.step([[299]], qkv=[x[:, :1] for x in (q / size, k * size, v * size)], **scoring)


@pytest.mark.parametrize(("sharpness", "size"), [(1, 1e-33), (1e9, 1e8), (1e9, 1e-5)])
def test_fp8_values_of_any_size_under_any_scores(path, sharpness, size):
    mirror = Mirror(1, 100, 1, group=1, fp8=True, dtype=torch.bfloat16, **path)
    q, k, v = mirror.qkv(1, 100)
    mirror.step([span(0, 100)], qkv=(q * sharpness, k, v * size))


def test_a_prefill_with_very_large_scores(path):
    """A row's best score must get a weight of exactly 1, in the blocks that need no mask too."""
    mirror = Mirror(1, 200, 1, group=1, dtype=torch.bfloat16, **path)
    q, k, v = mirror.qkv(1, 200)
    mirror.step([span(0, 200)], qkv=(q * 1e12, k, v))


def test_fp8_keeps_a_querys_small_entries(path):
    mirror = Mirror(1, 100, 1, group=1, fp8=True, dtype=torch.bfloat16, **path)
    q, k, v = mirror.qkv(1, 100)
    q[..., 0], k[..., 0] = 1e8, 0
    mirror.step([span(0, 100)], qkv=(q, k, v))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_fp8s_documented_error(head_dim):
    q, k, v = (randn(1, 1024, 4, head_dim, device="cpu") for _ in range(3))
    exact, rounded = (
        KVCache(1, 1024, 4, head_dim, dtype=dtype)(q, k, v, torch.arange(1024))
        for dtype in (torch.float32, FP8)
    )
    assert 0.030 < (rounded - exact).norm() / exact.norm() < 0.037


@pytest.mark.quick_cases("torch_*")
@every_kind
def test_copy_rows_reads_all_before_it_writes(path, kind):
    mirror = Mirror(3, 64, **kind, **path).fill(50)
    mirror.step([[50]])
    if mirror.table is None:
        mirror.cache.copy_rows([0, 1, 0], mirror.tensor([1, 0, 2]).int())
    else:
        mirror.cache.copy_rows(mirror.table[[0, 1, 0]].flatten(), mirror.table[[1, 0, 2]].flatten())
    mirror.keys, mirror.values = mirror.keys[[1, 0, 0]], mirror.values[[1, 0, 0]]
    mirror.step([[50], [51], [51]])


@pytest.mark.parametrize("compiled", [False, True])
def test_copy_rows_takes_ints_and_a_length(path, compiled):
    cache = KVCache(2, 8, 1, 16, **path)
    expected = cache.keys.normal_().clone()
    expected[0, :3] = expected[1, :3]

    def copy():
        cache.copy_rows(1, 0, length=3)
        cache.copy_rows([], [])

    (torch.compile(copy, fullgraph=True) if compiled else copy)()
    assert torch.equal(cache.keys, expected)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("blocks", [1, 2, 6, 99], ids="heads_at_once={}".format)
def test_the_cpu_gathers_pages_in_parts(monkeypatch, blocks, fp8):
    monkeypatch.setattr(torch_host, "MAX_GATHERED", blocks * 2 * 32 * 16 * (1 if fp8 else 4))
    monkeypatch.setattr(torch_host, "_thread", threading.local())
    mirror = Mirror(3, 48, 3, 16, page_size=16, window=20, fp8=fp8, device="cpu").fill(25)
    mirror.step([span(25, 3)] * 3, sinks=randn(6, device="cpu"))
    mirror.step([[28]] * 3)


def test_the_cpu_reads_pages_that_were_laid_out_for_a_gpu():
    mirror = Mirror(2, 48, 3, 16, page_size=16, device="cpu")
    mirror.cache.keys, mirror.cache.values = (
        x.contiguous() for x in (mirror.cache.keys, mirror.cache.values)
    )
    mirror.fill(25).step([[25], [25]])
