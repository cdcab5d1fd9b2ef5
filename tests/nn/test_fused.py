"""A layer's fused kernels, against the PyTorch that defines them."""

import copy

import pytest
import torch

from safeops import CacheIndex, fused
from safeops.fused import decode
from safeops.nn import GatedDeltaNet, Mamba2
from safeops_kernels.args import GatedNorm, Gates, Unconvolved
from tests.helpers import DEVICE, KERNEL_DTYPES, assert_near, needs_triton, randn, short_id, spy

pytestmark = needs_triton
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=short_id)


def assert_matches(function, inputs, dtype=None):
    """`function(backend, *inputs)` returns a list, which is compared with all its gradients."""
    found, seeds = [], None
    for backend, tensors in ("triton", inputs), ("torch", [x.double() for x in inputs]):
        leaves = [x.detach().requires_grad_() for x in tensors]
        results = function(backend, *leaves)
        seeds = seeds or [torch.randn_like(x) for x in results]
        cast = [seed.to(x.dtype) for seed, x in zip(seeds, results, strict=True)]
        found.append([*results, *torch.autograd.grad(results, leaves, cast)])
    for result, wanted in zip(*found, strict=True):
        assert_near(result, wanted, dtype)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "with_beta", "floor"),
    [((19,), False, None), ((19,), True, None), ((3, 40), True, None), ((67, 2), True, -5.0)],
    ids=short_id,
)
def test_gates(dtype, shape, with_beta, floor):
    def gates(backend, *tensors):
        log_decay, beta = fused.compute_gates(Gates(*tensors, beta_limit=2, floor=floor), backend)
        return [log_decay, beta] if with_beta else [log_decay]

    step, logit = (3 * randn(2, 67, *x, 2, dtype=dtype)[..., 0] for x in (shape, shape[:1]))
    inputs = [step, randn(shape[0]), randn(*shape, dtype=dtype), logit]
    assert_matches(gates, inputs[: 3 + with_beta])


def test_each_decay_is_accurate_however_small():
    step, zero = torch.linspace(-60, 100, 161, device=DEVICE).view(1, -1, 1), randn(1) * 0
    found, _ = fused.compute_gates(Gates(step, zero, zero), "triton")
    expected = -torch.nn.functional.softplus(step.double(), threshold=200)
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)


@every_dtype
@pytest.mark.parametrize(("size", "gated"), [(8, False), (100, True), (128, True), (256, True)])
def test_gated_norm(dtype, size, gated):
    def norm(backend, x, weight, gate=None):
        return [fused.gated_rms_norm(x, GatedNorm(weight, 1e-3, gate), backend)]

    x, gate = randn(2, 19, 3, 2 * size, dtype=dtype).chunk(2, 3)
    assert_matches(norm, [x, randn(size), gate][: 2 + gated])


@pytest.mark.quick_cases("600-*-bfloat16")
@every_dtype
@pytest.mark.parametrize("option", ["sigmoid", "gate_first"])
@pytest.mark.parametrize("size", [24, 600, 4096, 8200])
def test_gated_norm_of_groups(dtype, size, option):
    def norm(backend, x, weight, gate):
        return [fused.gated_rms_norm(x, GatedNorm(weight, 1e-3, gate, **{option: True}), backend)]

    x, gate = randn(2, 35, 2, 2 * size, dtype=dtype).chunk(2, 3)
    assert fused.can_normalize(x, "triton")
    assert_matches(norm, [x, randn(2, size), gate])


@pytest.mark.thorough
@every_dtype
@pytest.mark.parametrize(("head_dim", "packed"), [(24, True), (64, False)])
def test_convolved_ssd(dtype, head_dim, packed):
    """Packed, it has no biases, and its last tokens are past the last offset."""
    offsets = torch.tensor([0, 2, 2, 67], device=DEVICE) if packed else None

    def ssd(backend, joined, weight, dt, log_decay, skip, bias=None):
        tokens = Unconvolved(*joined.split(widths, 2), *weight.split(widths))
        biases = fused.ConvBiases(*[None] * 3 if bias is None else bias.split(widths))
        ssm = fused.SSM(dt, log_decay, skip, 16)
        return [fused.convolved_ssd(tokens, biases, ssm, cu_seqlens=offsets, backend=backend)]

    widths, batch = [32, 32, 4 * head_dim], 1 if packed else 2
    joined, dt = randn(batch, 70, sum(widths), dtype=dtype), randn(batch, 70, 4).abs()
    inputs = [joined, randn(sum(widths), 4), dt, -dt / 8, randn(4), randn(sum(widths))]
    assert_matches(ssd, inputs[: 6 - packed], dtype)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [(), (1,), (0, 1, 2)], ids=str)
def test_projections_of_one_input(autocast, frozen):
    layers = [torch.nn.Linear(24, size, bias=False, device=DEVICE) for size in (16, 40, 3)]
    for n in frozen:
        layers[n].requires_grad_(False)
    x = randn(9, 2, 24).requires_grad_()
    leaves, found = [x, *(each.weight for each in layers if each.weight.requires_grad)], []
    for backend in "triton", "torch":
        with torch.autocast(DEVICE, torch.bfloat16, autocast):
            ys = fused.project_sequences(x.transpose(0, 1), layers, backend)
        found.append([*ys, *torch.autograd.grad(ys, leaves, ys)])
    assert found[0][0].grad_fn is found[0][2].grad_fn
    for result, wanted in zip(*found, strict=True):
        assert result.dtype == wanted.dtype
        assert_near(result, wanted, torch.bfloat16 if autocast else None)


def make_layers(dtype=torch.float32, kind=GatedDeltaNet, **options):
    """The layer on the kernels, and the same in float64 on the PyTorch path."""
    if kind is GatedDeltaNet:
        options = {"num_value_heads": 4, "key_dim": 16, "value_dim": 8} | options
    layer = kind(24, 2, **options, device=DEVICE, dtype=dtype, backend="triton")
    torch.nn.init.normal_(layer.norm.weight)
    exact = copy.deepcopy(layer).double()
    exact.backend = "torch"
    return layer, exact


KINDS = {
    "delta": {"negative_eigenvalues": True},
    "kda": {"decay": "channel", "value_dim": 16},
    "mamba2": {"kind": Mamba2, "state_dim": 16, "head_dim": 32},
}


@pytest.mark.quick_cases("True-delta", "True-mamba2")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packed", [False, True])
def test_the_layers_gradients(kind, packed):
    x, d_y = randn(2, 1 if packed else 2, 21, 24)
    offsets = torch.tensor([0, 2, 2, 19], device=DEVICE) if packed else None
    found = []
    for layer in make_layers(**KINDS[kind]):
        leaf = x.to(layer.norm.weight.dtype).requires_grad_()
        y = layer(leaf, cu_seqlens=offsets)
        found.append([y, *torch.autograd.grad(y, [leaf, *layer.parameters()], d_y.to(y.dtype))])
    for result, wanted in zip(*found, strict=True):
        assert_near(result, wanted, times=2)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["kda", "mamba2"])
def test_launch_plans_repeat_a_training_step(kind):
    """Its third and later calls run plans."""
    layer = make_layers(torch.bfloat16, **KINDS[kind])[0]
    xs, found = randn(2, 2, 300, 24, dtype=torch.bfloat16), []
    for n in 0, 1, 1, 0:
        y = layer(x := xs[n].clone().requires_grad_())
        found.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], y)])
    assert all(map(torch.equal, found[0], found[3]))


@pytest.mark.parametrize(("kind", "count"), [("delta", 5), ("mamba2", 3)])
def test_the_convolutions_results_are_not_saved(kind, count):
    layer, saved = make_layers(**KINDS[kind])[0], set()

    def note(x):
        if x.shape[:2] == (1, 13) and x.numel() >= 13 * 32:
            saved.add(x.data_ptr())
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        y = layer(randn(1, 13, 24))
    assert y.requires_grad
    assert len(saved) == count  # the projections of 32 channels or more, and the norm's input


@pytest.mark.quick_cases("plain-float32", "decay=channel,key_dim=20-float32")
@every_dtype
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conv_size": 1, "num_value_heads": 2, "negative_eigenvalues": True},
        {"conv_size": 5, "key_dim": 60, "value_dim": 100, "num_value_heads": 6},
        {"key_dim": 128, "value_dim": 128},
        {"decay": "channel", "key_dim": 20},
        {"decay": "channel", "key_dim": 128, "value_dim": 128},
        {"key_dim": 256, "value_dim": 136, "num_value_heads": 2},
    ],
    ids=short_id,
)
@torch.no_grad()
def test_a_decode_step_is_one_op(dtype, options):
    (layer, exact), x = make_layers(dtype, **options), randn(3, 4, 24, dtype=dtype)
    cache, exact_cache = layer.make_cache(5, 8), exact.make_cache(5, 8)
    for each in cache, exact_cache:
        each.states.fill_(1)  # which a sequence that starts at 0 must not see
        each.history.fill_(1)
    rows = torch.tensor([3, 0, 4], device=DEVICE)
    with spy(decode, "_step") as step:
        for t, positions in enumerate([[0, -1, 0], [1, 0, -1], [2, 1, 1], [3, 2, 0]]):
            index = CacheIndex(torch.tensor(positions, device=DEVICE)[:, None], rows)
            token = x[:, t : t + 1].where(index.positions[..., None] >= 0, torch.nan)
            y, expected = layer(token, cache, index), exact(token.double(), exact_cache, index)
            assert_near(y, expected.nan_to_num(), times=2)
    assert step.call_count == 4
    assert_near(cache.states, exact_cache.states, dtype)
    assert_near(cache.history, exact_cache.history, dtype)
    assert torch.equal(cache.next_positions, exact_cache.next_positions)


@pytest.mark.parametrize("ahead", ["both", "history"])
@torch.no_grad()
def test_a_refused_step_changes_nothing(like_cuda, ahead):
    layer, x = make_layers()[0], randn(2, 1, 24)
    cache, zeros = layer.make_cache(2, 8), torch.zeros(2, 1, dtype=torch.int64, device=DEVICE)
    layer(x, cache, zeros)
    positions = zeros + 1
    if ahead == "both":
        positions[0] = 5
    else:
        moved = torch.tensor([[1], [-1]], device=DEVICE)
        cache.convolve(randn(2, 1, 96), randn(96, 4), moved)
    before = [buffer[0].clone() for buffer in (cache.states, cache.history, cache.next_positions)]
    y = layer(x, cache, positions)
    assert y[0].isnan().all()
    assert y[1].isfinite().all()
    after = [buffer[0] for buffer in (cache.states, cache.history, cache.next_positions)]
    assert all(map(torch.equal, before, after))
    with pytest.raises(IndexError):
        cache.check()


def test_there_is_no_backward_through_a_decode_step():
    layer = make_layers()[0]
    y = layer(randn(1, 1, 24), layer.make_cache(1, 8), torch.zeros(1, device=DEVICE).long())
    with pytest.raises(RuntimeError, match="for inference"):
        y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_decode_steps_projections_share_a_launch(compiled):
    from safeops_kernels.projection import launch

    (layer, exact), x = make_layers(torch.float16), randn(2, 1, 24, dtype=torch.float16)
    step = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with spy(launch, "project") as project:
        y = step(x, layer.make_cache(2, 8), torch.arange(1, device=DEVICE))
    assert [len(call.args[1]) for call in project.call_args_list] == [6]
    assert_near(y, exact(x.double()), times=2)


def hook(module):
    def changed(y):
        return tuple(map(changed, y)) if isinstance(y, tuple) else y + y.sum(-1, keepdim=True)

    module.register_forward_hook(lambda _, inputs, y: changed(y))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer, _: hook(layer.norm),
        lambda layer, _: hook(layer.decay),
        lambda _, cache: hook(cache),
        lambda layer, _: setattr(layer, "norm", torch.nn.Tanh()),
    ],
    ids=["norm", "decay", "cache", "replaced"],
)
@pytest.mark.quick_cases("delta-*", "*-replaced")
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_changed_part_is_called(kind, change):
    x, found = randn(1, 3, 24), []
    for layer in make_layers(**KINDS[kind]):
        cache, tokens = layer.make_cache(1, 8), x.to(layer.o_proj.weight.dtype)
        change(layer, cache)
        prefill = layer(tokens[:, :2], cache, torch.arange(2, device=DEVICE))
        step = layer(tokens[:, 2:], cache, torch.tensor([2], device=DEVICE))
        found.append(torch.cat([prefill, step, layer(tokens)], 1))
    assert_near(*found)


@pytest.mark.parametrize("name", ["norm.weight", "decay.log_rate", "decay.bias", "k_conv.weight"])
def test_a_weight_of_another_size_is_refused(name):
    layer, x = make_layers()[0], randn(1, 1, 24)
    weight, cache = layer.get_parameter(name), layer.make_cache(1, 8)
    weight.data = weight.data[:2]
    for cached in (), (cache, torch.arange(1, device=DEVICE)):
        with pytest.raises(ValueError, match="must be"):
            layer(x, *cached)
