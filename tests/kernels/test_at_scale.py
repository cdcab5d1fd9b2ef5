"""What only shows on a GPU: 32-bit offsets, grid limits, long sums and kernel compilations."""

import pytest
import torch

from safeops import CacheIndex, KVCache, linear_attention, segment_fsm
from safeops.cache import reference
from tests.helpers import KERNEL_DTYPES, assert_near, randn, short_id

pytestmark = pytest.mark.cuda


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of free GPU memory")


@pytest.mark.parametrize(
    "shape", [(33, 4096, 128, 128), (1, 2**17 + 70, 128, 128), (4400, 16, 16, 16)], ids=short_id
)
def test_linear_attention_equals_its_slices_run_apart(shape):
    require_memory(12)
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    out, state = linear_attention(x, x, x, output_final_state=True)
    last = x[-1:, :, -1:].clone()
    expected = linear_attention(last, last, last, output_final_state=True)
    assert_near(out[-1:, :, -1:], expected[0])
    assert_near(state[-1:, -1:], expected[1], torch.bfloat16)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
def test_linear_attention_stays_accurate_over_long_positive_sums(dtype):
    inputs = [(randn(1, 65_536, 1, 64).abs() / 16).to(dtype).requires_grad_() for _ in range(3)]
    out, _ = linear_attention(*inputs)
    expected, _ = linear_attention(*(x.double() for x in inputs))
    assert_near(out, expected)
    gradients = [torch.autograd.grad(x.sum(), inputs) for x in (out, expected)]
    for result, wanted in zip(*gradients, strict=True):
        assert_near(result, wanted)


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("head_first", [False, True])
def test_a_new_length_compiles_no_kernel(size, head_first, monkeypatch):
    import triton

    def train(length):
        shape = (2, 3, length, size) if head_first else (2, length, 3, size)
        x = randn(*shape, dtype=torch.bfloat16).requires_grad_()
        linear_attention(x, x, x, head_first=head_first)[0].sum().backward()

    train(5)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for length in (1, 2, 16, 63, 64, 1000):
        train(length)
    assert compiled == []


@pytest.mark.parametrize(("rows", "slots"), [(33, 65_536), (1, 2**21 + 64)])
def test_a_cache_of_more_than_2_to_the_31_elements(rows, slots):
    require_memory(16)
    cache = KVCache(rows, slots, 8, 128, dtype=torch.bfloat16, device="cuda")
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
