"""fla's own layers, with their operators imported from safeops.fla. They need its whole package."""

import ast
import inspect

import pytest
import torch

from safeops import fla
from tests.helpers import DEVICE, assert_near, needs_triton, randn

pytestmark = [needs_triton, pytest.mark.thorough]

KDA = {"head_dim": 16, "num_v_heads": 4, "allow_neg_eigval": True}


def operators_of(module):
    imports = [
        x for x in ast.parse(inspect.getsource(module)).body if isinstance(x, ast.ImportFrom)
    ]
    ops = [x for x in imports if x.module.startswith("fla.ops.") and ".utils" not in x.module]
    return [alias.name for statement in ops for alias in statement.names]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GatedLinearAttention", {}),
        ("KimiDeltaAttention", KDA),
        ("KimiDeltaAttention", KDA | {"safe_gate": True, "lower_bound": -5}),
        ("DeltaNet", {}),
        ("MultiScaleRetention", {}),
        ("MultiScaleRetention", {"mode": "fused_chunk"}),
    ],
)
@torch.no_grad()
def test_a_layer_packs_prefills_and_decodes(name, options, monkeypatch):
    """Past 64 tokens a layer takes the chunked form, whose state the recurrent one goes on from."""
    kind = getattr(pytest.importorskip("fla.layers"), name)
    from fla.models.utils import Cache

    # fla's norms would time their tiles, which is slow, and needs a GPU.
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0] * 3)
    for operator in operators_of(module := inspect.getmodule(kind)):
        monkeypatch.setattr(module, operator, getattr(fla, operator))
    layer = kind(hidden_size=32, num_heads=2, use_short_conv=False, layer_idx=0, **options)
    layer, x, cache = layer.to(DEVICE).eval(), randn(1, 68, 32), Cache()
    whole = layer(x)[0]
    parts = [layer(part, past_key_values=cache, use_cache=True)[0] for part in x.split(66, 1)]
    assert_near(torch.cat(parts, 1), whole, times=2)

    offsets = torch.tensor([0, 3, 71], device=DEVICE)
    with torch.enable_grad():
        packed = layer.train()(torch.cat([randn(1, 3, 32), x], 1), cu_seqlens=offsets)[0]
        packed.square().sum().backward()
    assert_near(packed[:, 3:], whole, times=2)
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in layer.parameters())
