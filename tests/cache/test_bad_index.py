"""Sequence 0 is always good and the others bad, in three rows that hold 40 tokens each."""

from dataclasses import dataclass, field, replace

import pytest
import torch

from safeops import KVCache
from tests.cache.mirror import Mirror, assert_refused, contents, span
from tests.helpers import BACKENDS, DEVICE

PAGED, RING = {"page_size": 4}, {"window": 8, "ring": 12}


@dataclass
class Case:
    sequences: list
    message: str
    kind: dict = field(default_factory=dict)
    rows: list | None = None
    pages: dict = field(default_factory=dict)  # entries of the table to replace
    only_packed: bool = False


CASES = {
    "past the end": Case([[0, 1], [255, 256]], "below max_length=256"),
    "one token past the end": Case([[0], [256]], "below max_length=256"),
    "wraps in int32": Case([[0], [2**32]], "below max_length=256"),
    "largest int64": Case([[0, 1], [2**63 - 1, -1]], "below max_length=256"),
    "skips": Case([[0, 1], [0, 2]], "consecutive"),
    "repeats": Case([[0, 1], [1, 1]], "consecutive"),
    "padding inside": Case([[0, 1, 2], [0, -1, 1]], "consecutive"),
    "a hole": Case([[0, 1, 2], [0, -1, 2]], "consecutive"),
    "row too large": Case([[0], [0]], "a row from 0 to 2", rows=[0, 3]),
    "row wraps in int32": Case([[0], [0]], "a row from 0 to 2", rows=[0, 2**32]),
    "negative row": Case([[0], [0]], "a row from 0 to 2", rows=[0, -1]),
    "shared row": Case(
        [span(0, 1, right=9), span(0, 1, right=9), span(1, 1, left=9)],
        "row of its own",
        rows=[0, 2, 2],
    ),
    "shared row with a window": Case([[0, 1]] * 3, "row of its own", {"window": 4}, [0, 2, 2]),
    "a gap": Case([[40], [41]], "to have written every position"),
    "a gap in pages": Case([[40, 41], [44, 45]], "to have written every position", PAGED),
    "past the table": Case([[0], [256]], "page_table's width", PAGED),
    "skips in pages": Case([[0, 1], [0, 200]], "consecutive", PAGED),
    "no page to write": Case([[3, 4], [3, 4]], "a page from 0 to 191", PAGED, pages={(1, 1): -1}),
    "no page to read": Case([[9], [9]], "a page from 0 to 191", PAGED, pages={(1, 0): 192}),
    "page wraps in int32": Case([[0], [0]], "a page from 0", PAGED, pages={(1, 0): 2**32}),
    "shared page": Case([[0], [1], [6]], "of its own", PAGED, pages={(1, 0): 77, (2, 1): 77}),
    "shared first page": Case(
        [[3, 4]] * 3, "pages of its own", PAGED, pages={(1, 0): 77, (2, 0): 77}
    ),
    "one page twice": Case([[3, 4]] * 2, "of its own", PAGED, pages={(1, 0): 77, (1, 1): 77}),
    "rolled back too far": Case([[35], [34]], "overwritten", RING),
    "two rolled back too far": Case([[35, 36], [34, 35]], "overwritten", RING),
    "skipped in a ring": Case([[40], [41]], "never written", RING),
    "past a ring's positions": Case([[0], [2**62]], r"below 2\*\*62", RING),
    "no such ring": Case([[0], [9]], "a row from 0 to 2", RING, [0, 2**40]),
    "too long for a ring": Case(
        [span(40, 5), span(40, 6)], "= 5 tokens a call", RING, only_packed=True
    ),
}
every_case = pytest.mark.parametrize(
    ("case", "packed"),
    [
        pytest.param(case, packed, id=name + ", packed" * packed)
        for name, case in CASES.items()
        for packed in (False, True)[case.only_packed :]
    ],
)


def prepare(case, packed, **options):
    torch.manual_seed(0)
    mirror = Mirror(3, 256, 1, **case.kind, **options)
    if mirror.table is not None:
        mirror.table = mirror.table.flatten().sort().values.view(3, -1)
    index = mirror.fill(40).index(case.sequences, case.rows, packed)
    for entry, page in case.pages.items():
        index.page_table[entry] = page
    return mirror, mirror.qkv(*index.positions.shape), index


@pytest.mark.quick_cases("torch-*", "triton-skips")
@every_case
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cpu_raises_before_writing(case, packed, backend):
    backend = backend if DEVICE == "cpu" else "auto"  # beside a GPU, Triton doesn't interpret
    mirror, (q, k, v), index = prepare(case, packed, device="cpu")
    cache, before = mirror.cache, contents(mirror.cache)
    cache.backend = backend
    for call in (cache, torch.compile(cache, fullgraph=True, backend="aot_eager")):
        with pytest.raises(IndexError, match=f"sequence [12] needed .*{case.message}"):
            call(q, k, v, index)
    with pytest.raises(IndexError, match="Bad cache index"):
        cache.attend(q, index)
    assert all(map(torch.equal, contents(cache), before))


def test_the_cpu_raises_under_inductor_too():
    mirror, qkv, index = prepare(CASES["shared page"], False, device="cpu")
    before = contents(mirror.cache)
    with pytest.raises(IndexError, match="pages of its own"):
        torch.compile(mirror.cache, fullgraph=True)(*qkv, index)
    assert all(map(torch.equal, contents(mirror.cache), before))


@pytest.mark.quick_cases("torch-*", "triton-past the end*", "triton-shared row")
@every_case
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_gpu_drops_the_sequence_and_check_raises(case, packed, backend, like_cuda):
    mirror, (q, k, v), index = prepare(case, packed, device=DEVICE, backend=backend)
    twin, cache = prepare(case, packed, device=DEVICE, backend=backend)[0], mirror.cache
    good = slice(1), slice(len(case.sequences[0]))
    expected = twin.step(case.sequences[:1], qkv=[x[good] for x in (q, k, v)])

    cache.write(k, v, index)
    assert all(map(torch.equal, contents(cache), contents(twin.cache)))
    with pytest.raises(IndexError, match=f"sequence [12] needed .*{case.message}"):
        cache.check()
    cache.check()  # reported once

    dropped = index.positions >= 0
    dropped[good] = False
    for out in (cache.attend(q, index), cache(q, k, v, index)):
        torch.testing.assert_close(out[good], expected)
        assert out[dropped].isnan().all()
        assert not out[index.positions < 0].any()
    with pytest.raises(IndexError, match=case.message):
        cache.check()


@pytest.mark.parametrize("column", [1023, 1024, 1099])
def test_a_page_missing_far_along_the_table(path, column):
    mirror = Mirror(1, 1100, 1, page_size=1, **path)
    index = mirror.index([[1099]])
    index.page_table[0, column] = -1
    assert_refused(mirror.cache, lambda: mirror.cache(*mirror.qkv(1, 1), index), "a page from 0")


def test_a_page_shared_far_along_the_batch(path):
    mirror = Mirror(130, 4, 1, **PAGED, **path)
    index = mirror.index([[0], *[[-1]] * 128, [0]])
    index.page_table[129] = index.page_table[0]
    k, v = mirror.qkv(130, 1)[1:]
    assert_refused(mirror.cache, lambda: mirror.cache.write(k, v, index), "pages of its own")


@pytest.mark.parametrize("offsets", [[1, 2, 4], [-1, 2, 4], [0, 3, 2], [0, 2, 5], [0, 2, 2**32]])
def test_bad_offsets_spoil_the_whole_call(path, offsets):
    mirror = Mirror(2, 8, **path)
    index = mirror.index([[0, 1], [0, -1]], packed=True)
    index, results = replace(index, cu_seqlens=mirror.tensor(offsets)), []
    assert_refused(
        mirror.cache,
        lambda: results.append(mirror.cache(*mirror.qkv(1, 4), index)),
        "cu_seqlens needed offsets that start at 0",
    )
    for out in results:
        assert out[0, :3].isnan().all()
        assert not out[0, 3].any()


def test_a_ring_attends_only_to_what_was_written(path):
    mirror = Mirror(1, 64, **RING, **path).fill(20)
    q, index = mirror.qkv(1, 1)[0], mirror.index([[20]])
    assert_refused(mirror.cache, lambda: mirror.cache.attend(q, index), "never written")


@pytest.mark.parametrize(
    ("source", "target"), [([1, 3], [0, 2]), ([1, 0], [0, -1]), ([1, 2], [0, 0]), (2**32, 1)]
)
def test_a_bad_copy_copies_nothing(path, source, target):
    cache = KVCache(3, 4, 1, 16, **path)
    cache.keys.normal_()
    assert_refused(cache, lambda: cache.copy_rows(source, target), "distinct targets from 0 to 2")
