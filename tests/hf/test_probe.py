"""Reading a model leaves no trace, needs no weights, and follows the model's changes."""

import pytest
import torch

from safeops import Engine
from safeops.hf import Decoder, make_cache
from tests.helpers import DEVICE, tiny_model
from tests.hf.test_decoder import assert_decodes_like_stock
from tests.hf.tiny import HIDDEN, tiny

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _no_grad(without_fla):
    with torch.no_grad():
        yield


@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_hook_sees_it(is_compiled):
    model, calls = tiny_model(), []
    for module in model.model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(None))
        module.register_forward_hook(lambda *_: calls.append(None))
    if is_compiled:
        first, second = model.model.layers[:2]
        first.forward = torch.compile(first.forward, backend="eager")
        second.mlp = torch.compile(second.mlp, backend="eager")
    Engine(model), Decoder(model, 1, 8), make_cache(model, 1, 8)
    assert not calls


@pytest.mark.parametrize("model_type", ["gemma4_text", "kimi_linear", "nemotron_h"])
def test_a_model_without_weights_needs_the_same_caches(model_type):
    expected = repr(Decoder(tiny(model_type), 1, 8).caches)
    assert repr(Decoder(tiny(model_type, device="meta"), 1, 8).caches) == expected


def test_pruned_heads_are_seen():
    model = tiny("llama")
    Decoder(model, 3, 16)
    attention = model.model.layers[0].self_attn
    for name, size in ("q_proj", 32), ("k_proj", 16), ("v_proj", 16):
        setattr(attention, name, torch.nn.Linear(HIDDEN, size, device=DEVICE))
    attention.o_proj = torch.nn.Linear(32, HIDDEN, device=DEVICE)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


def test_a_changed_attribute_is_seen():
    model = tiny_model()
    Decoder(model, 1, 8)
    model.model.layers[0].self_attn.is_causal = False
    with pytest.raises(NotImplementedError, match="not causal"):
        Decoder(model, 1, 8)


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_a_mask_from_a_hook_is_refused(model_type):
    model, zero = tiny(model_type), torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": zero[None, None].float()}),
        with_kwargs=True,
    )
    with pytest.raises(NotImplementedError, match="the mask of"):
        Decoder(model, 1, 8)(zero, zero)
