"""Latent attention's absorbed weights, and its limits. `test_every_model` walks the families."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from safeops import Engine
from safeops.hf import Decoder
from tests.helpers import DEVICE, assert_near
from tests.hf.test_every_model import CHECKS, assert_same, check_engine
from tests.hf.tiny import VOCAB, tiny

transformers = pytest.importorskip("transformers")

LENGTH = 8
compile_whole = partial(torch.compile, fullgraph=True, backend="eager", dynamic=False)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return tiny("deepseek_v3", num_hidden_layers=2)


def attention_of(model):
    return model.model.layers[1].self_attn


def decoded(decoder, tokens):
    """The logits of a prefill and of two decode steps."""
    positions = torch.arange(LENGTH, device=DEVICE).repeat(2, 1)
    calls = zip(*(x.split([LENGTH - 2, 1, 1], 1) for x in (tokens, positions)), strict=True)
    return torch.cat([decoder(*call) for call in calls], 1)


def assert_stock(decoder, model):
    tokens = torch.randint(3, VOCAB, (2, LENGTH)).to(DEVICE)
    assert_same(decoded(decoder, tokens), model(tokens, use_cache=False).logits)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def squash(module, args, output):
    return output.tanh()


def test_only_latents_are_stored(model):
    decoder, config = Decoder(model, 2, LENGTH), model.config
    for cache in decoder.caches:
        assert cache.keys.shape == (2, LENGTH, 1, config.kv_lora_rank + config.qk_rope_head_dim)
        assert cache.values is None
    assert_stock(decoder, model)


@pytest.mark.thorough
@pytest.mark.parametrize("check", CHECKS)
def test_mistral4_which_has_another_auto_class(check):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "llama_4_scaling_beta": 0.5}
    settings = {"rope_parameters": rope | {"original_max_position_embeddings": 4}, "head_dim": 24}
    check(tiny("mistral4", auto_class="AutoModelForImageTextToText", **settings))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_each_call_sees_the_weights_as_they_are(model, compiled):
    decoder, projection = Decoder(model, 2, LENGTH), attention_of(model).kv_b_proj
    step = compile_whole(decoder) if compiled else decoder
    assert_stock(step, model)
    projection.weight.data.mul_(2)
    assert_stock(step, model)
    projection.weight = nn.Parameter(projection.weight.flip(0))
    assert_stock(step, model)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_lora_is_absorbed_in_whatever_state_it_is(model, compiled):
    adapted, decoder = with_lora(model), Decoder(model, 2, LENGTH)
    step = compile_whole(decoder) if compiled else decoder
    assert all(cache.latent for cache in decoder.caches)
    assert_stock(step, model)
    with adapted.disable_adapter():
        assert_stock(step, model)
    adapted.merge_adapter()
    assert_stock(decoder, model)


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


CHANGES = {
    "hook": lambda model, x: x.register_forward_hook(squash),
    "subclass": lambda model, x: setattr(x, "__class__", Squashed),
    "forward": lambda model, x: setattr(x, "forward", lambda c: c.tanh() @ x.weight.T),
    "bias": lambda model, x: setattr(x, "bias", nn.Parameter(torch.randn_like(x.weight[:, 0]))),
    "dora": lambda model, x: with_lora(model, use_dora=True),
    "lora_bias": lambda model, x: with_lora(model, lora_bias=True),
    "hook_in_lora": lambda model, x: (with_lora(model), x.register_forward_hook(squash)),
}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("change", CHANGES)
def test_any_other_projection_is_run_and_its_results_are_stored(model, change):
    CHANGES[change](model, attention_of(model).kv_b_proj)
    decoder = Decoder(model, 2, LENGTH)
    assert not decoder.caches[1].latent
    assert_stock(decoder, model)


def test_a_hook_that_comes_after_the_caches(model):
    decoder = Decoder(model, 2, LENGTH)
    engine, prompts = Engine(model, max_length=LENGTH, compile=False), [[3, 4, 5]]
    engine.generate(prompts, max_new_tokens=2)
    attention_of(model).kv_b_proj.register_forward_hook(squash)
    with pytest.raises(NotImplementedError, match="Make the caches again"):
        assert_stock(decoder, model)
    (completion,) = engine.generate(prompts, max_new_tokens=1, do_sample=False)
    logprobs = model(torch.tensor(prompts, device=DEVICE)).logits[0, -1].log_softmax(0)
    assert completion.logprobs == pytest.approx([logprobs.max().item()], abs=1e-4)


def test_another_way_to_expand_latents_is_refused(model):
    stock = attention_of(model).expand_kv
    attention_of(model).expand_kv = lambda latent, k_rot: stock(latent.tanh(), k_rot)
    with pytest.raises(NotImplementedError, match="by a stock expand_kv"):
        Decoder(model, 2, LENGTH)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_sparse_model_is_served_while_it_sees_every_key(clone):
    model = tiny("deepseek_v32", num_hidden_layers=2, index_topk=LENGTH)
    indexer = attention_of(model).indexer
    assert_stock(clone(Decoder(model, 2, LENGTH)), model)
    assert attention_of(model).indexer is indexer
    with pytest.raises(NotImplementedError, match=f"leaves some keys out past {LENGTH} tokens"):
        Decoder(model, 2, LENGTH + 1)


def test_under_autocast():
    model = tiny("youtu", num_hidden_layers=2)  # It has no experts, which rounding could switch.
    tokens = torch.randint(3, VOCAB, (2, LENGTH)).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = decoded(Decoder(model, 2, LENGTH), tokens)
    assert_near(ours, model(tokens).logits, torch.bfloat16, times=3)


def test_in_an_engine(model):
    check_engine(model)
