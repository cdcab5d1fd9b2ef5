"""use_linear_attention, and what a Decoder does only for models with gated-delta layers."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from safeops import KVCache, StateCache, fused
from safeops.hf import Decoder, use_linear_attention
from safeops.hf.recurrent import past
from tests.helpers import (
    BACKENDS,
    DEVICE,
    HYBRID_TYPES,
    assert_near,
    needs_triton,
    randn,
    spy,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("without_fla")
each_type = pytest.mark.parametrize("model_type", HYBRID_TYPES)


class InFloat64(TorchFunctionMode):
    """Stock models compute their rule and their norms in float32, whatever their dtype. In the
    gradients, that rounding comes to 1e-5 and more."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        args, kwargs = tree_map(
            lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {})
        )
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **kwargs)


def with_stock(model_type="qwen3_5_text", dtype=torch.float32, **options):
    stock = tiny_model(model_type).to(dtype)
    stock.set_experts_implementation("eager")
    return use_linear_attention(copy.deepcopy(stock), **options), stock


def tokens(*shape):
    return torch.randint(3, 97, shape, device=DEVICE)


def logits_and_gradients(model, ids, **inputs):
    outputs = model(ids, labels=ids, use_cache=False, **inputs)
    gradients = torch.autograd.grad(outputs.loss, list(model.parameters()))
    return outputs.logits, torch.cat([x.flatten() for x in gradients])


@each_type
def test_logits_and_gradients_are_stock(model_type):
    (ours, stock), ids = with_stock(model_type, torch.float64), tokens(2, 70)
    mask = torch.arange(70, device=DEVICE) >= torch.tensor([[0], [5]], device=DEVICE)
    with spy(fused, "convolved_delta_rule") as op, InFloat64():
        expected = logits_and_gradients(stock.train(), ids, attention_mask=mask)
        assert op.call_count == 0
        results = logits_and_gradients(ours.train(), ids, attention_mask=mask)
        assert op.call_count == 2
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, times=100)
    assert list(ours.state_dict()) == list(stock.state_dict())


@needs_triton
@pytest.mark.quick_cases("qwen3_5_text")
@each_type
def test_the_fused_kernels_train_as_the_stock_model_does(model_type):
    (ours, stock), ids = with_stock(model_type, backend="triton"), tokens(2, 40)
    with spy(fused, "gated_rms_norm") as norm:
        results = logits_and_gradients(ours.train(), ids)
    assert norm.call_count == 2
    # These random models magnify rounding, so the stock model's own error is the measure.
    theirs = logits_and_gradients(stock.train(), ids)
    with InFloat64():
        expected = logits_and_gradients(stock.double(), ids)
    for result, their, wanted in zip(results, theirs, expected, strict=True):
        assert (result - wanted).norm() < 3 * (their - wanted).norm()


@needs_triton
@pytest.mark.quick_cases("qwen3_5_text")
@each_type
@torch.no_grad()
def test_a_decoder_takes_the_fused_step(model_type):
    model, ids = tiny_model(model_type), tokens(2, 5)
    decoder, positions = Decoder(model, 2, 8, backend="triton"), torch.arange(5, device=DEVICE)
    decoder(ids[:, :4], positions[:4])
    with spy(fused, "step_layer") as step:
        assert_near(decoder(ids[:, 4:], positions[4:]), model(ids).logits[:, 4:])
    assert step.call_count == 2


@needs_triton
@torch.no_grad()
def test_a_hooked_norm_is_called():
    models, ids = with_stock(backend="triton"), tokens(1, 5)
    for model in models:
        model.model.layers[0].linear_attn.norm.register_forward_hook(lambda _, x, y: -y)
    assert_near(*(model(ids).logits for model in models))


@each_type
@pytest.mark.parametrize("beams", [1, 2])
def test_generated_tokens_are_stock(model_type, beams):
    (ours, stock), ids = with_stock(model_type), tokens(2, 9)
    ids[1, :4] = 0
    options = {"attention_mask": ids > 0, "num_beams": beams, "do_sample": False}
    options |= {"min_new_tokens": 10, "max_new_tokens": 10}
    assert torch.equal(ours.generate(ids, **options), stock.generate(ids, **options))


@each_type
def test_guessed_tokens_are_rolled_back_as_in_the_stock_model(model_type):
    pytest.importorskip("transformers", minversion="5.27")
    (ours, stock), ids = with_stock(model_type), tokens(1, 4).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3, "max_new_tokens": 8, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    result, expected = ours.generate(ids, **options), stock.generate(ids, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_near(torch.stack(result.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("length", [1, 2, 3, 5])
@torch.no_grad()
def test_a_cache_keeps_the_states_of_as_many_guesses_as_it_asks_for(length):
    pytest.importorskip("transformers", minversion="5.27")
    ids, histories = tokens(1, 4 + length), []
    for model in with_stock():
        cache = model(ids[:, :4], use_cache=True).cache
        cache.activate_past_recording(recurrent_states_to_keep=3)
        model(ids[:, 4:], cache=cache)
        layer = cache.layers[2]
        states = [*layer.recurrent_states_history[0], layer.recurrent_states[0]]
        histories.append(torch.stack(states))
    assert_near(*histories)


@each_type
@torch.no_grad()
def test_a_decode_step_takes_the_fused_convolution(model_type):
    (ours, stock), ids = with_stock(model_type), tokens(2, 6)
    cache, expected = (x(ids[:, :5], use_cache=True).past_key_values for x in (ours, stock))
    with spy(ours.model.layers[0].linear_attn.safeops_modeling, "causal_conv1d_update") as update:
        logits = ours(ids[:, 5:], past_key_values=cache).logits
    assert update.call_count == 2
    assert_near(logits, stock(ids[:, 5:], past_key_values=expected).logits)
    counts = [getattr(x.layers[0], "cumulative_length_linear", 6) for x in (cache, expected)]
    assert counts == [6, 6]


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_cache_goes_on_by_several_tokens(backend):
    (ours, stock), ids = with_stock(backend=backend), tokens(1, 12)
    earlier = ours(ids[:, :7], use_cache=True).past_key_values
    assert_near(ours(ids[:, 7:], past_key_values=earlier).logits, stock(ids).logits[:, 7:])


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen3_5_text")) for x in HYBRID_TYPES],
)
@pytest.mark.thorough
def test_the_layers_train_from_one_graph(model_type):
    ours, stock = with_stock(model_type)
    counter = CompileCounterWithBackend("inductor")
    for number in 0, 2:
        layer, plain = (model.train().model.layers[number].linear_attn for model in (ours, stock))
        x = randn(2, 70, 64).requires_grad_()
        y = torch.compile(layer, fullgraph=True, backend=counter)(x)
        with InFloat64():
            expected = plain.double()(x.double())
        assert_near(y, expected)
        assert_near(*(torch.autograd.grad(z.square().sum(), x)[0] for z in (y, expected)))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_whole_model_trains_compiled_at_any_length():
    ours, _ = with_stock(dtype=torch.float64)
    compiled = torch.compile(ours.train(), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 21, 70:
        ids = tokens(2, length)
        with torch.compiler.set_stance("default" if length == 21 else "fail_on_recompile"):
            results = logits_and_gradients(compiled, ids)
        for result, wanted in zip(results, logits_and_gradients(ours, ids), strict=True):
            assert_near(result, wanted, torch.float32)


@torch.no_grad()
def test_copies_and_a_second_call_keep_our_op():
    (ours, stock), ids = with_stock(), tokens(1, 4)
    for model in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), use_linear_attention(ours):
        with spy(past, "linear_attention") as op:  # it makes a cache
            assert_near(model(ids).logits, stock(ids).logits)
        assert op.call_count == 2


def test_a_model_that_would_ignore_us_is_refused_and_left_alone():
    with pytest.raises(NotImplementedError, match="no recurrent layer"):
        use_linear_attention(tiny_model())
    model = tiny_model("qwen3_5_text")
    first, last = (model.model.layers[n].linear_attn for n in (0, 2))
    last.forward = last.forward
    for serve in use_linear_attention, lambda model: Decoder(model, 1, 8):
        with pytest.raises(NotImplementedError, match="has its own forward"):
            serve(model)
    assert type(first) is type(last)


def test_a_layer_that_isnt_the_one_we_know_is_refused(monkeypatch):
    model = tiny_model("qwen3_5_text")
    layer = model.model.layers[0].linear_attn
    stock = type(layer).forward
    with monkeypatch.context() as patch:
        wrapper = functools.wraps(stock)(lambda *args, **kwargs: 2 * stock(*args, **kwargs))
        patch.setattr(type(layer), "forward", wrapper)
        with pytest.raises(NotImplementedError, match="as transformers' own does"):
            use_linear_attention(model)
    del layer.in_proj_z
    with pytest.raises(NotImplementedError, match="differs in in_proj_z"):
        use_linear_attention(model)


@torch.no_grad()
def test_an_offloaded_convolution_is_loaded_while_it_runs():
    (ours, stock), ids = with_stock(), tokens(1, 4)
    conv = ours.model.layers[0].linear_attn.conv1d
    weight, conv.weight = conv.weight, None
    conv._hf_hook = mock.Mock(  # This is what Accelerate's hook does.
        pre_forward=lambda module: setattr(module, "weight", weight),
        post_forward=lambda module, _: setattr(module, "weight", None),
    )
    assert_near(ours(ids).logits, stock(ids).logits)
    assert conv.weight is None


@torch.no_grad()
def test_a_decoder_has_both_caches_forks_and_never_goes_back():
    model, ids = tiny_model("qwen3_5_text"), tokens(2, 8)
    ids[1, :6], stock_class = ids[0, :6], type(model.model.layers[0].linear_attn)
    decoder = pickle.loads(pickle.dumps(Decoder(model, 2, 8, page_size=4)))
    assert [type(cache) for cache in decoder.caches] == [StateCache, KVCache, StateCache]
    assert type(model.model.layers[0].linear_attn) is stock_class
    pages = decoder.make_allocator()
    decoder(ids[:1, :6], pages.reserve(["a"], 6))
    pages.fork("a", "b", decoder.caches)
    assert_near(decoder(ids[:, 6:], pages.reserve(["a", "b"], 2)), model(ids).logits[:, 6:])
    pages.truncate("a", 7)
    with pytest.raises(IndexError, match="next position"):  # noqa: PT012
        decoder(ids[:1, 7:], pages.reserve(["a"], 1))
        decoder.check()
