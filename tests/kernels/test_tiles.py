"""Every tile configuration that ships: a compiler can get one wrong and the others right."""

import pytest
import torch

from safeops.linear import reference
from safeops_kernels.common import hardware
from tests.helpers import (
    DEVICE,
    KERNEL_DTYPES,
    assert_near,
    needs_triton,
    short_id,
)
from tests.linear.cases import (
    EVERYTHING,
    assert_matches_when_long,
    make_call,
    on,
    split_delta_rule,
    split_every,
)

pytestmark = needs_triton
every_size = pytest.mark.parametrize("size", [64, 128, 256])
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)


LINEAR_VARIANTS = [
    {"decay": decay, "normalize": normalize}
    for normalize in (False, True)
    for decay in (None, "head", "token")
]


@every_size
@every_dtype
@pytest.mark.parametrize("options", LINEAR_VARIANTS, ids=short_id)
@pytest.mark.cuda
def test_linear_attention(play_gpu, size, dtype, options, monkeypatch):
    """Each width of the state, with segments, checkpoints, and more chunks than pipeline stages."""
    from safeops_kernels.linear import configs

    play_gpu(1)
    call = make_call((1, 700, 4, size, size), dtype, offsets=[0, 30, 30, 690], **options)
    widest = configs.choose(hardware.describe(DEVICE), dtype, size, size).plain.block_v
    for width in {widest, min(widest, 64), min(widest, 32)}:
        split_every(monkeypatch, 333, interval=128, block_v=width)
        assert_matches_when_long(on("triton"), call)


@every_size
@every_dtype
@pytest.mark.parametrize(
    "options", [x for x in LINEAR_VARIANTS if x["decay"] != "head"], ids=short_id
)
@pytest.mark.cuda
def test_linear_attention_with_qk_l2norm(play_gpu, size, dtype, options, monkeypatch):
    """Only the forward kernels differ. Without `common.ptxas`, several come out wrong."""
    from safeops_kernels.linear import configs

    play_gpu(1)
    call = make_call((1, 700, 4, size, size), dtype, **options, qk_l2norm=True)
    expected = on("torch")(**{n: x.double() if torch.is_tensor(x) else x for n, x in call.items()})
    widest = configs.choose(hardware.describe(DEVICE), dtype, size, size).plain.block_v
    for width in {widest, min(widest, 64), min(widest, 32)}:
        split_every(monkeypatch, 384, block_v=width)
        for result, wanted in zip(on("triton")(**call), expected, strict=True):
            assert_near(result, wanted, dtype)


@pytest.mark.quick_cases("*-bfloat16-plain-128")
@every_size
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float32, {"decay": "token", "normalize": True})],
    ids=short_id,
)
def test_linear_attention_in_one_segment(play_gpu, size, dtype, options):
    play_gpu(1)
    length = 333 if DEVICE == "cuda" else 66 if dtype == torch.bfloat16 else 18
    assert_matches_when_long(on("triton"), make_call((1, length, 1, size, size), dtype, **options))


@pytest.mark.quick_cases("small-plain-float16")
@every_dtype
@pytest.mark.parametrize("options", [{}, {"decay": "token", "normalize": True}], ids=short_id)
def test_linear_attention_with_partial_tiles(play_gpu, dtype, options):
    play_gpu(1)
    assert_matches_when_long(on("triton"), make_call((2, 67, 1, 80, 20), dtype, **options))


@pytest.mark.quick_cases("*-256")
@every_size
@every_dtype
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_linear_attention_on_a_few_tokens(size, dtype, options):
    call = make_call((1, 3, 1, size, 40), dtype, **options)
    for result, wanted in zip(
        on("triton")(**call), reference.linear_attention(**call), strict=True
    ):
        assert_near(result, wanted)


@every_size
@every_dtype
@pytest.mark.parametrize("width", [None, 64, 32, 16], ids=lambda width: f"width={width}")
@pytest.mark.cuda
def test_delta_rule(play_gpu, size, dtype, width):
    """The widest state that a GPU takes, and each that a part-filled one narrows it to."""
    if width is not None and dtype == torch.float32:
        pytest.skip("float32 has one width")
    for directions in 1, 2:  # a backward pass has twice the scans
        play_gpu(1 if width is None else directions * 6 * size // width)
        options = {"decay": "token", "beta": 2, "offsets": [0, 30, 30, 390], "group": 2}
        call = make_call((1, 400, 1, size, size), dtype, **options, qk_l2norm=width != 32)
        assert_matches_when_long(on("triton"), call)


@every_dtype
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.cuda
def test_delta_rule_in_segments(play_gpu, size, dtype, monkeypatch):
    play_gpu(1)
    split_delta_rule(monkeypatch, 8, parts=2)
    options = {"decay": "token", "beta": 0.1, "offsets": [0, 30, 30, 1590], "qk_l2norm": True}
    call = make_call((1, 1600, 1, size, size), dtype, **options, group=2)
    call["log_decay"] /= 16
    assert_matches_when_long(on("triton"), call)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.cuda
def test_the_portable_twins_of_hoppers_kernels(size, monkeypatch):
    monkeypatch.setattr("safeops_kernels.delta.hopper.serves", lambda *_: False)
    options = {"decay": "token", "beta": 2, "qk_l2norm": True, "group": 2}
    assert_matches_when_long(
        on("triton"), make_call((2, 400, 2, size, size), torch.bfloat16, **options)
    )


both_rules = pytest.mark.parametrize("beta", [None, 0.5], ids=["gla", "kda"])


def channel_call(shape, dtype, beta, **options):
    """Its heads merge all levels, some and none."""
    call = make_call(shape, dtype, decay="channel", beta=beta, qk_l2norm=bool(beta), **options)
    call["log_decay"] *= torch.tensor([1 / 16, 150, 3000], device=DEVICE)[:, None]
    return call


@every_size
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_id)
@both_rules
@pytest.mark.parametrize("width", [None, 64, 32, 16], ids=lambda width: f"width={width}")
@pytest.mark.cuda
def test_channel_decay(play_gpu, size, dtype, beta, width):
    """float16 runs in float32."""
    if width is not None and dtype == torch.float32:
        pytest.skip("float32 has one width")
    for directions in 1, 2:
        play_gpu(1 if width is None else directions * 9 * size // width)
        call = channel_call((1, 400, 3, size, size), dtype, beta, offsets=[0, 30, 30, 390])
        assert_matches_when_long(on("triton"), call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short_id)
@pytest.mark.parametrize("size", [64, 128])
@both_rules
@pytest.mark.cuda
def test_channel_decay_in_segments(play_gpu, size, dtype, beta, monkeypatch):
    play_gpu(1)
    split_delta_rule(monkeypatch, 8, parts=2)
    call = channel_call((1, 1600, 3, size, size), dtype, beta, offsets=[0, 30, 30, 1590])
    assert_matches_when_long(on("triton"), call)


@pytest.mark.parametrize("sizes", [(128, 128), (80, 40), (72, 120), (128, 256)], ids=short_id)
@pytest.mark.parametrize("hopper", [True, False])
@both_rules
@pytest.mark.cuda
def test_channel_gradients_with_and_without_hoppers_kernel(sizes, hopper, beta, monkeypatch):
    if not hopper:
        monkeypatch.setattr("safeops_kernels.delta.hopper.serves", lambda *_: False)
    call = channel_call((60, 150, 3, *sizes), torch.bfloat16, beta)  # several turns for a program
    assert_matches_when_long(on("triton"), call)


@pytest.mark.quick_cases("small-(80,72)-wide")
@pytest.mark.parametrize("multiprocessors", [1, 99], ids=["wide", "narrow"])
@pytest.mark.parametrize(
    "sizes",
    [(80, 72), *(pytest.param(x, marks=pytest.mark.cuda) for x in [(40, 136), (130, 24)])],
    ids=short_id,
)
def test_delta_rule_with_partial_tiles(play_gpu, multiprocessors, sizes):
    play_gpu(multiprocessors)
    call = make_call((1, 67, 1, *sizes), torch.bfloat16, decay="token", beta=1)
    assert_matches_when_long(on("triton"), call)
