"""What only shows on a GPU: 32-bit offsets and grid limits."""

import pytest
import torch

from safeops import CacheIndex, KVCache, segment_fsm
from safeops.cache import reference
from safeops_kernels.cache.formats import FILLED
from tests.helpers import KERNEL_DTYPES, assert_near, randn, require_memory, short_id

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("rows", "slots"), [(33, 65_536), (1, 2**21 + 64)])
def test_a_cache_of_more_than_2_to_the_31_elements(rows, slots):
    require_memory(16)
    cache = KVCache(rows, slots, 8, 128, dtype=torch.bfloat16, device="cuda")
    cache._ledger[:, FILLED] = slots  # as if zeros had been written
    q, k, v = (randn(1, 1, 8, 128, dtype=torch.bfloat16) for _ in range(3))
    index = CacheIndex(*(torch.tensor([last - 1], device="cuda") for last in (slots, rows)))
    out = cache(q, 16 * q, v, index)  # the new key takes all the weight from the zeros before it
    assert_near(out, v)
    cache.write(k, v, index)
    assert torch.equal(cache.keys[-1, -1], k[0, 0])


def test_a_cache_with_more_than_65535_sequences():
    batch = 70_000
    cache = KVCache(batch, 4, 1, 16, device="cuda")
    q, k, v = (randn(batch, 3, 1, 16) for _ in range(3))
    positions = torch.arange(3, device="cuda").expand(batch, 3)
    out = cache(q, k, v, CacheIndex(positions, torch.randperm(batch, device="cuda")))
    cache.check()
    assert_near(out[-2:], reference.attend(k[-2:], v[-2:], q[-2:], positions, torch.arange(2)))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_a_long_prefill(dtype):
    q, k, v = (randn(2, 3000, heads, 128, dtype=dtype) for heads in (8, 2, 2))
    positions = torch.arange(3000, device="cuda") - torch.tensor([[0], [777]], device="cuda")
    out = KVCache(2, 4096, 2, 128, dtype=dtype, device="cuda")(q, k, v, positions)
    exact = KVCache(2, 4096, 2, 128, dtype=torch.float64, device="cuda")
    assert_near(out, exact(q.double(), k.double(), v.double(), positions))


@pytest.mark.parametrize("shape", [(70_000, 33), (3, 100_001)], ids=short_id)
def test_segment_fsm_equals_the_pytorch_path(shape):
    tokens = torch.randint(30, shape, device="cuda")
    results = [segment_fsm(tokens, 0, 1, 2, backend=backend) for backend in ("triton", "torch")]
    assert all(map(torch.equal, *results))
