"""Promise 1 for Python floats: an op gets each new value, though the graph computes with it too."""

import pytest
import torch

from safeops import KVCache, StateCache, fused, linear_attention
from safeops.nn.rotary import rotate
from safeops_kernels.args import DeltaLayerStep, GatedNorm, Gates, Unconvolved
from tests.helpers import DEVICE, assert_near, needs_triton, randn

POSITIONS = torch.arange(5, device=DEVICE)


def attend_alone(q, k, v, cache, **options):
    cache.write(k, v, POSITIONS)
    return cache.attend(q, POSITIONS, **options)


def make_kv_cache():
    return KVCache(1, 8, 1, 16, device=DEVICE)


def make_latent_cache():
    return KVCache(1, 8, 1, 16, latent=True, device=DEVICE)


def normalize(q, k, v, _, eps):
    return fused.gated_rms_norm(q, GatedNorm(v[0, 0, 0], eps, k), "triton")


def bounded_gates(q, k, v, _, floor):
    gates = Gates(q, k[0, 0, :, 0], v[0, 0], floor=-floor)
    return fused.compute_gates(gates, "triton")[0]


def step_layer(q, k, v, cache, eps, floor):
    tokens = Unconvolved(*(x[:, :1, 0] for x in (q, k, v)), *[v[0, :2, 0].T] * 3)
    gates = Gates(q[:, :1], k[0, 0, :, 0], v[0, 0], k[:, :1, :, 1], floor=-floor)
    step = DeltaLayerStep(tokens, gates, GatedNorm(v[0, 0, 0], eps, k[:, :1]))
    fused.step_layer(cache, POSITIONS[:1], step)  # so that there is a state to decay
    return 100 * fused.step_layer(cache, POSITIONS[1:2], step)


# For each op: what makes its cache, a call of it, and its floats.
OPS = {
    "linear_attention": (
        lambda: None,
        lambda q, k, v, _, **options: linear_attention(q, k, v, normalize=True, **options)[0],
        ["scale", "eps"],
    ),
    "kv_write_attend": (
        make_kv_cache,
        lambda q, k, v, cache, **options: cache(q, k, v, POSITIONS, **options),
        ["scale", "softcap"],
    ),
    "kv_attend": (make_kv_cache, attend_alone, ["scale", "softcap"]),
    "latent_write_attend": (
        make_latent_cache,
        lambda q, k, v, cache, **options: cache(q, k, None, POSITIONS, **options),
        ["scale", "softcap"],
    ),
    "latent_attend": (
        make_latent_cache,
        lambda q, k, v, cache, **options: attend_alone(q, k, None, cache, **options),
        ["scale", "softcap"],
    ),
    "gates": (lambda: None, bounded_gates, ["floor"]),
    "state_recur": (
        lambda: StateCache(1, 1, 16, 16, normalize=True, device=DEVICE),
        lambda q, k, v, cache, **options: cache(q, k, v, POSITIONS, **options),
        ["scale", "eps"],
    ),
    "gated_rms_norm": (lambda: None, normalize, ["eps"]),
    "state_step_layer": (
        lambda: StateCache(1, 1, 16, 16, conv_dim=48, conv_size=2, device=DEVICE, backend="triton"),
        step_layer,
        ["eps", "floor"],
    ),
}


def test_every_float_of_every_op_is_listed():
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("safeops::"):
            schema = getattr(torch.ops.safeops, name.partition("::")[2]).default._schema
            if floats := [x.name for x in schema.arguments if "float" in str(x.type)]:
                found[schema.name.partition("::")[2]] = floats
    for name in "linear_attention", "gated_rms_norm", "gates":
        assert found.pop(f"{name}_backward") == found[name]  # whose it gets
    assert found == {name: floats for name, (_, _, floats) in OPS.items()}


@needs_triton
@pytest.mark.quick_cases("kv_attend-softcap*")
@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("op", "name"), [(op, name) for op, (_, _, floats) in OPS.items() for name in floats]
)
def test_a_float_that_is_also_used_in_arithmetic(op, name, dynamic):
    make, call, floats = OPS[op]

    def block(q, k, v, cache, temperature):
        options = dict.fromkeys(floats, 2.0) | {name: 8 / temperature}
        return call(q, k, v, cache, **options) + v * temperature

    compiled, cache = torch.compile(block, fullgraph=True, dynamic=dynamic), make()
    q, k, v = (randn(1, 5, 1, 16).abs().requires_grad_(cache is None) for _ in range(3))
    for temperature in (1.5, 2.5, 3.5, 2.5):
        result, expected = (run(q, k, v, cache, temperature) for run in (compiled, block))
        assert_near(result, expected)
        if cache is None:
            assert_near(*(torch.autograd.grad(x.square().sum(), q)[0] for x in (result, expected)))


@pytest.mark.thorough
def test_a_rotary_base_that_is_also_used_in_arithmetic():
    def block(x, base):
        return rotate([x], POSITIONS, base)[0] + x * base

    compiled, x = torch.compile(block, fullgraph=True), randn(1, 5, 1, 4)
    for base in (1.5, 2.5, 3.5):
        assert_near(compiled(x, base), block(x, base))
