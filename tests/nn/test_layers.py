"""What every layer promises."""

import copy
import io
import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from safeops import CacheIndex, PageAllocator
from safeops.nn import Attention, GatedDeltaNet, LinearAttention, Mamba2
from safeops.nn.rotary import rotate
from tests.helpers import DEVICE, assert_near, largest_allocation, needs_triton, randn

DIM = 32
LAYERS = {
    "attention": partial(Attention, DIM, 2, num_kv_heads=1, qk_norm=True, qkv_bias=True),
    "linear": partial(LinearAttention, DIM, 2, decay="gated"),
    "delta": partial(GatedDeltaNet, DIM, 2, num_value_heads=4, value_dim=8),
    "gla": partial(
        LinearAttention, DIM, 2, decay="channel", feature_map="identity", normalize=False
    ),
    "kda": partial(GatedDeltaNet, DIM, 1, num_value_heads=2, key_dim=16, decay="channel"),
    "mamba2": partial(Mamba2, DIM, 4, state_dim=8, num_groups=2),
}
VARIATIONS = {
    "window": partial(Attention, DIM, 3, head_dim=16, window=4),
    "no rotary": partial(Attention, DIM, 4, head_dim=5, rope_base=None),
    "no decay": partial(LinearAttention, DIM, 2, feature_map="relu", key_dim=24),
    "retention": partial(
        LinearAttention, DIM, 2, feature_map=torch.tanh, decay="fixed", normalize=False
    ),
    "normalized gla": partial(LinearAttention, DIM, 1, num_value_heads=2, decay="channel"),
    "no convolution": partial(GatedDeltaNet, DIM, 1, conv_size=0, negative_eigenvalues=True),
    **{f"{name} on Triton": partial(make, backend="triton") for name, make in LAYERS.items()},
}


def for_layers(makers):
    return pytest.mark.parametrize(
        "make",
        [
            pytest.param(
                partial(make, device=DEVICE), id=name, marks=[needs_triton] * ("Triton" in name)
            )
            for name, make in makers.items()
        ],
    )


each_layer, each_variation = for_layers(LAYERS), for_layers(LAYERS | VARIATIONS)


def integers(values):
    return torch.tensor(values, device=DEVICE)


def with_gradients(layer, y, x):
    weights = torch.arange(y.numel(), device=DEVICE).cos().view(y.shape).to(y.dtype)
    dx, *others = torch.autograd.grad(y, [x, *layer.parameters()], weights)
    return y, dx, torch.cat([other.flatten() for other in others])


def assert_all_near(results, expected, dtype=None, times=1):
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, dtype, times=times)


@pytest.mark.quick_cases("*[!n]", "*ion", "attention *", "linear *", "delta *")
@each_variation
@torch.no_grad()
def test_prefill_then_decode_equals_the_full_pass(make):
    layer, x = make(), randn(3, 16, DIM)
    full, cache = layer(x), layer.make_cache(2, 16)

    def feed(rows, *parts):
        """Each part is (sequence, start, stop, padding on the left, padding on the right)."""
        tokens = [pad(x[n, a:b], (0, 0, *sides), value=torch.nan) for n, a, b, *sides in parts]
        positions = [pad(torch.arange(a, b), sides, value=-1) for _, a, b, *sides in parts]
        expected = [pad(full[n, a:b], (0, 0, *sides)) for n, a, b, *sides in parts]
        index = CacheIndex(torch.stack(positions).to(DEVICE), integers(rows))
        live = (index.positions >= 0)[..., None]
        y = layer(torch.stack(tokens), cache, index)
        assert_near(y.where(live, 0), torch.stack(expected))
        assert not y.nan_to_num().where(~live, 0).any()

    feed([0, 1], (0, 0, 11, 0, 0), (1, 0, 2, 4, 5))
    feed([1, 0], (1, 2, 3, 0, 0), (0, 11, 12, 0, 0))
    feed([0, 1], (0, 12, 15, 0, 0), (2, 0, 1, 2, 0))  # sequence 2 takes over row 1
    feed([0, 1], (0, 0, 0, 0, 1), (2, 1, 2, 0, 0))
    feed([0, 1], (0, 15, 16, 0, 0), (2, 2, 3, 0, 0))


@each_layer
@torch.no_grad()
def test_a_paged_and_packed_fork_equals_the_full_pass(make):
    layer, x = make(), randn(2, 9, DIM)
    x[1, :6] = x[0, :6]
    cache = layer.make_cache(2, 12, page_size=4)
    pages = PageAllocator(6, 4, 12, max_sequences=2, device=DEVICE)
    layer(x[:1, :6], cache, pages.reserve(["a"], 6))
    pages.fork("a", "b", cache)
    y = layer(x[:, 6:].reshape(1, 6, DIM), cache, pages.reserve(["a", "b"], 3, packed=True))
    assert_near(y.view(2, 3, DIM), layer(x)[:, 6:])


@pytest.mark.quick_cases("*[!n]", "attention")
@each_variation
def test_packed_equals_separate(make):
    layer, x, offsets = make(), randn(1, 24, DIM).requires_grad_(), [0, 9, 9, 10, 12, 21]
    packed = layer(x, cu_seqlens=integers(offsets).int())
    separate = torch.cat([layer(x[:, a:b]) for a, b in pairwise(offsets)], 1)
    expected = with_gradients(layer, pad(separate, (0, 0, 0, 3)), x)
    assert_all_near(with_gradients(layer, packed, x), expected)


@for_layers(LAYERS | {"window": VARIATIONS["window"]})
def test_packed_memory_is_linear(make):
    layer, length = make(), 2048
    x, offsets = randn(1, length, DIM), integers([0, 10, length])
    layer(x, cu_seqlens=offsets).sum().backward()  # on a GPU, inductor's tuning allocates too
    largest = largest_allocation(lambda: layer(x, cu_seqlens=offsets).sum().backward())
    assert largest < length**2  # not even a bool for each pair of tokens


@pytest.mark.quick_cases("False-linear")
@each_layer
@pytest.mark.parametrize("cached", [False, True])
def test_24_instances_share_one_graph(make, cached):
    counter, x = CompileCounterWithBackend("inductor"), randn(2, 5, DIM)
    for _ in range(24):
        layer = make()
        where = (layer.make_cache(2, 8), integers(range(5))) if cached else ()
        with torch.set_grad_enabled(not cached):
            assert_near(torch.compile(layer, fullgraph=True, backend=counter)(x, *where), layer(x))
    assert counter.frame_count == 1


@pytest.mark.quick_cases("False-*")
@each_layer
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_and_checkpointing(make, compiled):
    layer, x, offsets = make(), randn(1, 20, DIM).requires_grad_(), integers([0, 7, 20])
    expected = with_gradients(layer, layer(x, cu_seqlens=offsets), x)

    def run(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(layer, x, cu_seqlens=offsets, use_reentrant=False)

    y = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(x)
    assert y.dtype == torch.bfloat16
    # A layer rounds at each of its stages.
    assert_all_near(with_gradients(layer, y, x), expected, torch.bfloat16, times=3)
    with torch.autocast(DEVICE, torch.bfloat16), torch.no_grad():
        cached = layer(x[:, :7], layer.make_cache(1, 8), integers(range(7)))
    assert_near(cached, expected[0][:, :7], times=3)


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@torch.no_grad()
def test_a_cast_layer(make, dtype):
    layer, x = make().to(dtype), randn(1, 9, DIM, dtype=dtype)
    expected = copy.deepcopy(layer).double()(x.double())
    for y in layer(x), layer(x, layer.make_cache(1, 9), integers(range(9))):
        assert y.dtype == dtype
        assert_near(y, expected, times=3)


@for_layers({name: make for name, make in (LAYERS | VARIATIONS).items() if "Triton" not in name})
def test_meta_initialisation_and_a_state_dict_round_trip(make):
    torch.manual_seed(1)
    layer, x = make(), randn(1, 6, DIM)
    with torch.device("meta"):
        other = make(device=None)
    assert other(x.to("meta")).shape == x.shape
    other.to_empty(device=DEVICE)
    for tensor in other.state_dict().values():
        tensor.fill_(torch.nan)
    for module in other.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert other(x).isfinite().all()

    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(x), layer(x))


@each_layer
def test_from_pretrained_gives_a_cache_that_holds_nothing(make, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer = make(device=None)
            self.cache = self.layer.make_cache(1, 8)
            self.post_init()

    def garbage(x, **options):
        return torch.full_like(x, torch.nan if x.is_floating_point() else 3, **options)

    saved, x = Model(transformers.PretrainedConfig()), randn(1, 6, DIM)
    saved.save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", garbage)
        model = Model.from_pretrained(tmp_path).to(DEVICE)
    assert not any(x.any() for x in model.cache.buffers() if not x.is_floating_point())
    assert_near(model.layer(x, model.cache, integers(range(6))), saved.to(DEVICE).layer(x))
    model.cache.check()


@each_layer
def test_no_tokens(make):
    layer, x = make(), randn(1, 0, DIM)
    for y in layer(x), layer(x, cu_seqlens=integers([0, 0])):
        assert y.shape == x.shape
    assert layer(x, layer.make_cache(1, 4), integers([]).long()).shape == x.shape


@each_layer
def test_bad_offsets(make):
    run = partial(make(), randn(1, 6, DIM), cu_seqlens=integers([0, 4, 2, 9]))
    if DEVICE == "cuda":
        assert run().isnan().all()
    else:
        with pytest.raises(ValueError, match="cu_seqlens must start at 0, never fall"):
            run()


def call_with_cache_of(layer, other):
    cache = other.to(DEVICE).make_cache(1, 4)
    return layer.to(DEVICE)(randn(1, 2, 8), cache, integers([0, 1]))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: Attention(30, 4), ValueError, "got 30 and 4. Or give head_dim"),
        (lambda: Attention(8, 4, num_kv_heads=3), ValueError, "multiple of num_kv_heads"),
        (lambda: Attention(6, 2), ValueError, "even head_dim, got 3"),
        (lambda: Attention(8, 2, window=0), ValueError, "window must be at least 1"),
        (lambda: Attention(8, 2, rope_base=0), ValueError, "rope_base must be finite and above"),
        (lambda: Attention(8, 2).make_cache(1, 4, page_size=2, ring=True), ValueError, "a ring"),
        (lambda: LinearAttention(8, 2, decay="slow"), ValueError, "decay must be one of"),
        (lambda: LinearAttention(8, 2, feature_map="exp"), ValueError, "feature_map must be"),
        (lambda: LinearAttention(8, 2, feature_map="silu"), ValueError, "never negative"),
        (lambda: GatedDeltaNet(8, 2, num_value_heads=3), ValueError, "multiple of num_heads"),
        (lambda: GatedDeltaNet(8, 2, value_dim=0), ValueError, "value_dim must be at least 1"),
        (lambda: GatedDeltaNet(8, 2, decay=None), ValueError, "decay must be one of"),
        (lambda: Mamba2(8, 3), ValueError, "got dim=8 and 3 heads. Or give head_dim"),
        (lambda: Mamba2(8, 2, num_groups=4), ValueError, "multiple of num_groups"),
        (lambda: Mamba2(8, 2, state_dim=0), ValueError, "state_dim must be at least 1"),
        (lambda: Mamba2(8, 2, conv_size=0), ValueError, "conv_size must be"),
        (lambda: call_with_cache_of(Mamba2(8, 2), Mamba2(8, 4)), ValueError, "has 4 heads"),
        (lambda: GatedDeltaNet(8, 2)(torch.ones(2, 8)), ValueError, "dim=8], got [2, 8]"),
        (lambda: Attention(8, 2)(torch.ones(1, 2, 8), torch.ones(2)), TypeError, "by name"),
        (lambda: Attention(8, 2)(torch.ones(1, 2, 8), None, torch.ones(2)), ValueError, "together"),
        (lambda: call_with_cache_of(Attention(8, 2), GatedDeltaNet(8, 2)), TypeError, "KVCache"),
        (
            lambda: call_with_cache_of(Attention(8, 2), Attention(8, 2, window=2)),
            ValueError,
            "window of 2",
        ),
        (
            lambda: call_with_cache_of(LinearAttention(8, 2), GatedDeltaNet(8, 2)),
            ValueError,
            "normalize=False",
        ),
    ],
)
def test_bad_arguments(attempt, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attempt()


@pytest.mark.parametrize("start", [2**20, 2**24, 2**40, 2**62 - 9])
@torch.no_grad()
def test_rotary_positions_are_as_exact_far_along_a_ring(start):
    """Attention depends on distances alone. Eager keys must also suit compiled queries."""
    layer, x = Attention(DIM, 2, window=4, device=DEVICE), randn(1, 8, DIM)
    ring, positions = layer.make_cache(1, 16, ring=True), torch.arange(8, device=DEVICE) + start
    ring.window = 1  # which sees no history, and so may start anywhere
    ring.write(*randn(2, 1, 3, 2, DIM // 2), positions[:3] - 3)
    ring.window = 4
    first = layer(x[:, :6], ring, positions[:6])
    rest = torch.compile(layer, fullgraph=True)(x[:, 6:], ring, positions[6:])
    assert_near(torch.cat([first, rest], 1)[:, 3:], layer(x)[:, 3:])


@pytest.mark.parametrize("size", [2, 16])
def test_rotary_angles_are_those_of_float64(size):
    def turn(x):
        return rotate([x], torch.arange(5, device=DEVICE) + 2**24, 10_000.0)[0]

    frequencies = 10_000.0 ** (torch.arange(size // 2, dtype=torch.float64) * -2 / size)
    angles = (torch.arange(5) + 2**24)[:, None] * frequencies
    x = pad(torch.ones(1, 5, 1, size // 2, device=DEVICE), (0, size // 2))
    for run in (turn, torch.compile(turn, fullgraph=True)):
        assert_near(run(x)[0, :, 0], torch.cat([angles.cos(), angles.sin()], 1))


def test_a_first_call_on_fake_tensors_leaves_later_ones_real():
    x, positions = randn(1, 3, 1, 6), torch.arange(3, device=DEVICE)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rotate([x], positions, 123.0)
    assert_near(rotate([x], positions, 123.0)[0][:, 0], x[:, 0])
