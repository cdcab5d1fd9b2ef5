import functools
import pickle

import pytest
import torch

from safeops import CacheIndex
from safeops.hf import Decoder
from safeops.hf.support import MODEL_TYPES
from tests.helpers import BACKENDS, DEVICE, assert_near, tiny_model

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def assert_decodes_like_stock(model, decoder):
    """A prefill padded on both sides, then single tokens, against whole sequences run alone."""
    sequences = torch.randint(97, (2, 8), device=DEVICE)
    expected = model(sequences).logits
    rows, both = tensor([2, 0]), tensor([[0], [1]])
    positions = tensor([[0, 1, 2, 3, 4, 5], [-1, -1, 0, 1, 2, -1]])
    live = positions >= 0
    tokens = sequences[both, positions].masked_fill(~live, -100)

    logits = decoder(tokens, CacheIndex(positions, rows))
    assert_near(logits[live], expected[both, positions][live])
    assert not logits[~live].any()
    positions, prompt = positions.amax(1, keepdim=True), CacheIndex(positions, rows)
    assert_near(decoder(tokens, prompt, last_only=True), expected[both, positions])
    for _ in range(2):
        positions = positions + 1
        logits = decoder(sequences[both, positions], CacheIndex(positions, rows))
        assert_near(logits, expected[both, positions])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_type(model_type):
    model = tiny_model(model_type)
    decoder = Decoder(model, 3, 16)
    assert_decodes_like_stock(model, torch.compile(decoder, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend(backend):
    model = tiny_model()
    assert_decodes_like_stock(model, Decoder(model, 3, 16, backend=backend))


@pytest.mark.parametrize("rope_type", ["linear", "llama3", "yarn"])
def test_each_rope_type(rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    if rope_type != "linear":
        rope["original_max_position_embeddings"] = 16
    if rope_type == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=64)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_model_is_left_as_it_was(implementation):
    model = tiny_model()
    model.set_attn_implementation(implementation)
    call = {"input_ids": tensor([[0, 5, 6]]), "attention_mask": tensor([[0, 1, 1]])}
    before, config = model(**call).logits, model.config.to_dict()
    decoder = Decoder(model, 3, 16).train()
    assert_decodes_like_stock(model, decoder)
    assert torch.equal(model(**call).logits, before)
    assert model.config.to_dict() == config
    assert model.config._attn_implementation == implementation


def test_weights_are_shared_and_caches_are_not_saved():
    model = tiny_model()
    decoder = Decoder(model, 3, 16)
    assert list(decoder.state_dict()) == list(model.state_dict())
    model.load_state_dict(tiny_model().state_dict())
    assert_decodes_like_stock(model, decoder)
    assert_decodes_like_stock(model, pickle.loads(pickle.dumps(decoder)))


def test_a_bad_index_is_reported_once_and_writes_nothing():
    decoder = Decoder(tiny_model(), 1, 4)

    def overflow():
        decoder(tensor([[5, 6]]), tensor([3, 4]))
        decoder.check()

    with pytest.raises(IndexError, match="below max_length=4"):
        overflow()
    decoder.check()
    assert not any(cache.keys.any() for cache in decoder.caches)


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("gemma2", {}, "model_type is 'gemma2'"),
        ("mistral", {"sliding_window": 15}, "sliding window of 15"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "of 4",
        ),
        ("gemma", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_models_that_would_be_wrong_are_refused(model_type, overrides, reason):
    with pytest.raises(NotImplementedError, match=reason):
        Decoder(tiny_model(model_type, **overrides), 1, 16)


def test_a_window_that_never_bites_is_served():
    model = tiny_model("mistral", sliding_window=8)
    assert_decodes_like_stock(model, Decoder(model, 3, 8))


def test_a_layer_that_bypasses_us_is_refused():
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.forward = attention.forward  # bound to the original, as offloading hooks do
    with pytest.raises(NotImplementedError, match=r"calls came from \[0\]"):
        Decoder(model, 1, 16)(tensor([[5]]), tensor([0]))


def test_a_custom_forward_is_refused():
    class Custom(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.forward)
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).logits * 2

    with pytest.raises(NotImplementedError, match="its own forward"):
        Decoder(Custom(tiny_model().config), 1, 16)


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda model: setattr(model, "forward", model.forward), "its own forward"),
        (lambda model: model.register_forward_hook(print), "forward hooks"),
        (lambda model: model.register_forward_pre_hook(print), "forward hooks"),
        (lambda model: model.model.layers.pop(0), r"count up from 0, got \[1\]"),
    ],
)
def test_an_altered_model_is_refused(alter, reason):
    model = tiny_model()
    alter(model)
    with pytest.raises(NotImplementedError, match=reason):
        Decoder(model, 1, 16)


def test_a_cast_must_reach_the_caches():
    model = tiny_model()
    decoder = Decoder(model, 1, 16)
    model.bfloat16()
    with pytest.raises(ValueError, match=r"Call .to\(\) on the Decoder"):
        decoder(tensor([[5]]), tensor([0]))
    assert_near(decoder.bfloat16()(tensor([[5]]), tensor([0])), model(tensor([[5]])).logits)


def test_bad_input():
    model = tiny_model()
    with pytest.raises(TypeError, match="must be a transformers model"):
        Decoder(torch.nn.Linear(2, 2), 1, 16)
    with pytest.raises(NotImplementedError, match="no lm_head"):
        Decoder(model.model, 1, 16)
    with pytest.raises(ValueError, match=r"tokens must be \[batch, time\]"):
        Decoder(model, 1, 16)(tensor([5]), tensor([0]))
    with pytest.raises(TypeError, match="tokens must be int32 or int64"):
        Decoder(model, 1, 16)(tensor([[5.0]]), tensor([0]))
