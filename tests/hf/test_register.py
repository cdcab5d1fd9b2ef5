"""A user's own model is served once it is checked, and a wrong one never is."""

import pytest
import torch

from safeops.hf import Decoder, ModelSpec, make_cache, register
from safeops.hf.models import REGISTERED
from tests.engine import stock
from tests.helpers import DEVICE, assert_near, tiny_model, tiny_variant
from tests.hf import test_make_cache
from tests.hf.test_decoder import assert_decodes_like_stock
from tests.hf.tiny import tiny

transformers = pytest.importorskip("transformers")
mistral = pytest.importorskip("transformers.models.mistral.modeling_mistral")


@pytest.fixture(autouse=True)
def _forget_registrations():
    with torch.no_grad():
        yield
    REGISTERED.clear()


class OwnConfig(transformers.MistralConfig):
    model_type = "own"


class Own(transformers.MistralForCausalLM):
    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = outputs.logits.tanh() * 3
        return outputs


def own_model(**parts):
    """Each of `parts` is a class for that module of the first layer."""
    settings = tiny_variant("mistral", sliding_window=20).config.to_dict()
    del settings["model_type"]
    model = Own(OwnConfig(**settings)).to(DEVICE).eval()
    for name, cls in parts.items():
        getattr(model.model.layers[0], name).__class__ = cls
    return model


def attention_with(change):
    class OwnAttention(mistral.MistralAttention):
        def forward(self, **inputs):
            return super().forward(**inputs | change(inputs))

    return {"self_attn": OwnAttention}


def mlp_with(change):
    class OwnMLP(mistral.MistralMLP):
        def forward(self, x):
            return super().forward(change(x))

    return {"mlp": OwnMLP}


def columns(x):
    return torch.arange(x.shape[1], device=DEVICE)[:, None]


def test_a_registered_class_is_served_by_every_adapter():
    with pytest.raises(NotImplementedError, match=r"'own', which we don't know; safeops.hf.regis"):
        Decoder(own_model(), 3, 16)
    register(first := own_model().train())
    assert first.training
    model = own_model()
    assert_decodes_like_stock(model, Decoder(model, 3, 16))
    stock.assert_stock(stock.small_engine(model), model)
    cache = make_cache(model, 2, 20)
    test_make_cache.assert_stock(model, test_make_cache.prompts(), cache)


def test_a_subclass_of_a_known_family_is_served_only_once_registered():
    model = Own(tiny_model("mistral").config).to(DEVICE).eval()
    with pytest.raises(NotImplementedError, match="its own forward"):
        Decoder(model, 3, 16)
    register(model)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (mlp_with(lambda x: x.cumsum(1)), "a token's logits differ from its own by"),
        (mlp_with(lambda x: x * (1 + (x.shape[1] == 1))), "in decoding, a token's"),
        (mlp_with(lambda x: x * (1 + (columns(x) >= 16))), "in a packed batch"),
        (mlp_with(lambda x: x * (1 + (columns(x) >= 32))), "past its window of 20"),
        (attention_with(lambda x: {"position_bias": x["hidden_states"]}), "takes position_bias"),
        (attention_with(lambda x: {"attention_mask": x["attention_mask"] + 1}), "bias of its own"),
        (attention_with(lambda x: {"attention_mask": x["attention_mask"].add_(1)}), "its own"),
        (attention_with(lambda x: {"is_causal": False}), "not causal"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_and_stays_unknown(parts, reason):
    with pytest.raises(NotImplementedError, match=reason):
        register(own_model(**parts))
    assert not REGISTERED


def test_an_unknown_wrapper_gets_the_spec_of_its_text_model():
    model = tiny("lfm2_vl", auto_class="AutoModelForImageTextToText")
    register(model)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


def test_a_spec_names_the_layers_and_the_limits():
    model = own_model()
    with pytest.raises(NotImplementedError, match=r"name it in ModelSpec\(layers="):
        register(model, ModelSpec(layers="stack"))
    register(model, ModelSpec(layers="layers", limit=lambda config: (40, "it tires")))
    with pytest.raises(NotImplementedError, match="it tires past 40 tokens"):
        Decoder(model, 1, 41)


def test_bad_input():
    with pytest.raises(ValueError, match="in float32"):
        register(own_model().bfloat16())
    with pytest.raises(TypeError, match="must be a transformers model"):
        register(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="must be a ModelSpec"):
        register(own_model(), {})
    with pytest.raises(NotImplementedError, match="ALiBi"):
        register(tiny_model("bloom"))


def test_a_spec_adds_to_that_of_a_known_family():
    """The check ends before the position at which Llama 4 scales its queries."""

    class Subclass(transformers.Llama4ForCausalLM):
        pass

    model = tiny("llama4_text", floor_scale=32)
    register(Subclass(model.config).to(DEVICE), ModelSpec(needs_host=True))
    ids, places = torch.randint(97, (1, 40), device=DEVICE), torch.arange(40, device=DEVICE)
    decoder = Decoder(model, 1, 40)
    decoder(ids[:, :35], places[:35])
    assert_near(decoder(ids[:, 35:], places[35:]), model(ids).logits[:, 35:])
