import pytest
import torch

from safeops import linear_attention
from safeops.linear import ops
from tests.helpers import BACKENDS, DEVICE, KERNEL_DTYPES, randn, short_id
from tests.linear.cases import (
    EVERYTHING,
    assert_matches,
    differentiate,
    make_call,
    on,
    quick_on_triton,
)

every_backend = pytest.mark.parametrize("backend", BACKENDS)
BAD_OFFSETS = [[1, 4, 8], [0, 5, 3, 8], [0, 4, 9], [0, -1, 8], [0, 2**32 + 4, 8], [0, 4, 2**32 + 8]]


@quick_on_triton("int32-triton")
@every_backend
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=short_id)
def test_an_empty_sequence_keeps_its_state(backend, index_dtype):
    call = make_call((1, 8, 2, 16, 16), decay="token", offsets=[0, 3, 3, 8])
    call["cu_seqlens"] = call["cu_seqlens"].to(index_dtype).repeat_interleave(2)[::2]
    results = assert_matches(on(backend), call)
    assert torch.equal(results["final_state"][1], call["initial_state"][1])


@quick_on_triton("plain-?0,1,70?-triton")
@every_backend
@pytest.mark.parametrize(
    "offsets", [[0, 64, 65, 130], [0, 0, 130, 130, 130], [0, 1, 70], [0, 0], [0]], ids=short_id
)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_offsets(backend, offsets, options):
    call = make_call((1, 130, 1, 16, 16), offsets=offsets, **options)
    if len(offsets) == 1:
        assert not on(backend)(**call)[0].any()
    else:
        assert_matches(on(backend), call)


@pytest.mark.parametrize("head_first", [False, True])
def test_no_step_copies_a_strided_tensor(head_first):
    """That would make the PyTorch path quadratic."""

    def allocated(length):
        x = randn(*((1, 2, length) if head_first else (1, length, 2)), 3, 16).requires_grad_()
        options = {"cu_seqlens": torch.tensor([0, 9, length], device=DEVICE), "normalize": True}
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            on("torch", head_first=head_first, **options)(*x.unbind(3))[0].sum().backward()
        return sum(max(0, event.nbytes()) for event in profile.kineto_results.events())

    assert allocated(2048) < 4.2 * allocated(512)


@every_backend
def test_no_tokens(backend):
    assert_matches(on(backend), make_call((1, 0, 2, 16, 16), offsets=[0, 0, 0]))


@quick_on_triton("float32-triton")
@every_backend
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_reaches_no_other_sequence_and_padding_gives_zeros(backend, dtype):
    call = make_call((1, 50, 1, 16, 16), dtype, offsets=[0, 10, 20, 30], **EVERYTHING)
    clean, seeds = differentiate(on(backend), call)
    for x in (call["q"], call["k"], call["v"], call["log_decay"], seeds["out"]):
        x[:, 10:20] = x[:, 30:] = torch.nan
    results, _ = differentiate(on(backend), call, seeds)
    for name, result in results.items():
        if name.endswith("state"):
            assert torch.equal(result[::2], clean[name][::2])
        else:
            assert torch.equal(result[:, :10], clean[name][:, :10])
            assert torch.equal(result[:, 20:30], clean[name][:, 20:30])
            assert not result[:, 30:].any()


@quick_on_triton("head-?0,5,3,8?-triton", "token-?0,4,9?-triton")
@every_backend
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=short_id)
@pytest.mark.parametrize("decay", ["head", "token"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_offsets_give_nan_where_they_cant_be_read(backend, offsets, decay, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(ops, "check_offsets", lambda *_: None)
    call = make_call((1, 8, 1, 16, 16), offsets=offsets, **EVERYTHING | {"decay": decay})
    results, _ = differentiate(on(backend), call)
    assert [name for name, x in results.items() if not x.isnan().all()] == []


@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=short_id)
def test_bad_offsets_raise_on_the_cpu(offsets):
    x = torch.ones(1, 8, 1, 4)
    with pytest.raises(ValueError, match=r"start at 0, never fall, and end at or before time = 8"):
        linear_attention(x, x, x, cu_seqlens=torch.tensor(offsets))


@pytest.mark.parametrize(
    ("batch", "change", "error", "message"),
    [
        (2, {}, ValueError, "batch size must be 1"),
        (1, {"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a tensor"),
        (1, {"cu_seqlens": torch.tensor([0.0, 8])}, TypeError, "must be int32 or int64"),
        (1, {"cu_seqlens": torch.tensor([[0, 8]])}, ValueError, r"\[sequences \+ 1\]"),
        (1, {"cu_seqlens": torch.zeros(0).long()}, ValueError, r"\[sequences \+ 1\]"),
        (1, {"cu_seqlens": torch.zeros(2, device="meta").long()}, ValueError, "must be on cpu"),
        (1, {"initial_state": torch.ones(1, 1, 4, 4)}, ValueError, r"= \[2, 1, 4, 4\]"),
    ],
)
def test_bad_input(batch, change, error, message):
    x = torch.ones(batch, 8, 1, 4)
    with pytest.raises(error, match=message):
        linear_attention(x, x, x, **{"cu_seqlens": torch.tensor([0, 3, 8])} | change)
