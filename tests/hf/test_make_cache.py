"""`generate` gives stock tokens on our cache."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch._dynamo.utils import counters

from safeops.hf import Decoder, make_cache
from tests.helpers import (
    ATTENTION_TYPES,
    BACKENDS,
    DEVICE,
    assert_near,
    short_id,
    tiny_model,
    tiny_variant,
)
from tests.hf.tiny import tiny

transformers = pytest.importorskip("transformers")


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def prompts():
    ids = tensor([[0, 0, 0, 0, 9, 8, 7], [3, 4, 5, 6, 3, 4, 5]])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def one_prompt():
    return {name: x[1:] for name, x in prompts().items()}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 12, "eos_token_id": None, "disable_compile": True}
    return model.generate(**inputs, **defaults | options)


def assert_stock(model, inputs, cache=None, **options):
    expected = generate(model, inputs, **options)
    cache = cache or make_cache(model, 6, 40)
    assert torch.equal(generate(model, inputs, past_key_values=cache, **options), expected)
    assert cache.get_seq_length() >= expected.shape[1] - 1
    return expected


@pytest.mark.parametrize("model_type", ATTENTION_TYPES)
def test_each_model_type(model_type):
    model = tiny_variant(model_type)
    assert_stock(model, prompts())
    assert_stock(model, prompts(), num_beams=3)
    assert_stock(model, one_prompt(), prompt_lookup_num_tokens=3)


@pytest.mark.filterwarnings("error:`past_key_values`")
def test_it_can_be_passed_as_cache():
    pytest.importorskip("transformers", minversion="5.27")
    model = tiny_variant("llama")
    cache = make_cache(model, 2, 40)
    assert torch.equal(generate(model, prompts(), cache=cache), generate(model, prompts()))
    assert cache.get_seq_length() == 18


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "num_return_sequences": 3},
        {"do_sample": True, "num_beams": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 2},
        {"prefill_chunk_size": 1},
    ],
    ids=short_id,
)
def test_each_way_of_generating(options):
    assert_stock(tiny_model(), prompts(), **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend(backend):
    model = tiny_variant("gpt_oss")
    assert_stock(model, prompts(), make_cache(model, 2, 10, backend=backend), max_new_tokens=4)


def test_rejected_drafts_are_rolled_back():
    model = tiny_variant("mistral")
    assert_stock(model, one_prompt(), assistant_model=tiny_model())


def test_a_prompt_of_embeddings():
    model, inputs = tiny_model(), prompts()
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_stock(model, inputs)


@pytest.mark.parametrize("inputs", [prompts, one_prompt])
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.quick_cases("eager-prompts")
def test_generate_compiles_one_graph_for_all_steps_and_caches(inputs, compiler):
    model = tiny_variant("gemma2")
    mode = {} if DEVICE == "cuda" and compiler == "inductor" else {"mode": None}
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, **mode)
    config._compile_all_devices = True
    expected, cache = generate(model, inputs()), make_cache(model, 2, 20)
    counters.clear()
    for used in (cache, cache, make_cache(model, 2, 20)):
        used.reset()
        options = {"past_key_values": used, "compile_config": config, "disable_compile": False}
        assert torch.equal(generate(model, inputs(), **options), expected)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize(
    "options", [{}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}], ids=short_id
)
def test_a_second_turn(options):
    model = tiny_model()
    cache = make_cache(model, 1, 60)
    ids = torch.cat([assert_stock(model, one_prompt(), cache), tensor([[3, 4]])], 1)
    assert_stock(model, {"input_ids": ids, "attention_mask": ids >= 0}, cache, **options)
    assert_stock(model, {"input_ids": ids, "attention_mask": ids >= 0}, cache)


def test_a_step_that_fails_doesnt_count():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny_model()
    cache = make_cache(model, 2, 40)
    with pytest.raises(ValueError, match="needs use_cache=True"):
        generate(model, prompts(), past_key_values=cache, use_cache=False)
    with model.model.layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(model, prompts(), past_key_values=cache)
    assert cache.get_seq_length() == 0
    assert_stock(model, prompts(), cache)


def test_memory_is_freed_without_the_cycle_collector():
    model = tiny_model()
    cache = make_cache(model, 1, 8)
    model(tensor([[5]]), past_key_values=cache)
    tensors = weakref.ref(cache.caches[0].keys), weakref.ref(model.model.norm.weight)
    gc.collect()
    gc.disable()
    try:
        del model, cache
        assert [alive() for alive in tensors] == [None, None]
    finally:
        gc.enable()


def test_the_base_model_keeps_its_signature():
    model = tiny_model()
    before, inputs = inspect.signature(model.model.forward), prompts().values()
    outputs = model.model(*inputs, past_key_values=make_cache(model, 2, 8))
    assert_near(outputs[0][:, 4:], model.model(*inputs)[0][:, 4:])
    assert inspect.signature(model.model.forward) == before


@pytest.mark.parametrize("model_type", ["llama", "mamba2"])
def test_the_cache_can_be_made_inside_the_call(model_type):
    """Python then finds the model's `generate` before the model is adapted."""
    model, options = tiny(model_type), {"max_new_tokens": 3, "disable_compile": True}
    expected = model.generate(**one_prompt(), **options)
    result = model.generate(**one_prompt(), **options, past_key_values=make_cache(model, 2, 16))
    assert torch.equal(result, expected)


def test_a_padded_conversation_goes_on():
    model = tiny_variant("mistral")
    cache = make_cache(model, 2, 40)
    ids = torch.cat([assert_stock(model, prompts(), cache), tensor([[5, 6], [7, 8]])], 1)
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 14), value=1)
    assert_stock(model, {"input_ids": ids, "attention_mask": mask}, cache)


def test_a_prefix_is_filled_once_then_copied_repeated_and_cropped():
    model, inputs = tiny_model("gpt2"), one_prompt()
    cache, prefix = make_cache(model, 3, 20), inputs["input_ids"][:, :5]
    assert_near(model(prefix, past_key_values=cache).logits, model(prefix).logits)
    for other in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert_stock(model, inputs, other)
    cache.crop(-2)
    cache.batch_repeat_interleave(3)
    assert cache.get_seq_length() == 3
    assert_stock(model, inputs, cache, num_beams=3)


def test_other_calls_work_as_before():
    model = tiny_model()
    keys, config = list(model.state_dict()), model.config.to_dict()
    options = {"output_hidden_states": True, **prompts()}
    before = model(**options), generate(model, prompts(), cache_implementation="static")
    assert_stock(model, prompts())
    for other in (model, copy.deepcopy(model)):
        after = torch.compile(other, fullgraph=True, backend="eager")(**prompts())
        assert torch.equal(after.logits, before[0].logits)
        assert len(other(**options).hidden_states) == len(before[0].hidden_states)
        assert torch.equal(generate(other, prompts(), cache_implementation="static"), before[1])
    assert (list(model.state_dict()), model.config.to_dict()) == (keys, config)
    assert_near(Decoder(model, 1, 8)(tensor([[5]]), tensor([0])), model(tensor([[5]])).logits)


def test_a_copied_model_uses_its_own_weights_and_layers():
    model = tiny_model()
    assert_stock(model, prompts())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        cache = make_cache(other, 2, 20)
        other.load_state_dict(tiny_model().state_dict())
        other.model.layers[1] = tiny_model().model.layers[1]
        assert_stock(other, prompts(), cache)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": 15}, IndexError, "21 tokens, but the cache has max_length=20"),
        ({"num_beams": 2}, ValueError, "batch_size=2, got 4 rows"),
        ({"attention_mask": torch.ones(2, 7).tril(4)}, NotImplementedError, "ends with a 0"),
        ({"use_cache": False}, ValueError, "needs use_cache=True"),
        (
            {"output_attentions": True, "return_dict_in_generate": True},
            NotImplementedError,
            "output_attentions",
        ),
    ],
)
def test_what_cant_be_served_is_refused(options, error, message):
    model = tiny_model()
    with pytest.raises(error, match=message):
        generate(model, {}, **prompts() | options, past_key_values=make_cache(model, 2, 20))


def test_misuse_is_refused():
    model, other = tiny_model(), tiny_variant("mistral")
    cache, ids = make_cache(model, 2, 40), prompts()["input_ids"]
    with pytest.raises(NotImplementedError, match="only a model that make_cache was called with"):
        generate(other, prompts(), past_key_values=cache)
    make_cache(other, 1, 8)
    with pytest.raises(ValueError, match="made for another model"):
        generate(other, prompts(), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="2-D attention_mask"):
        model(ids, attention_mask=torch.ones(2, 1, 7, 7, device=DEVICE), past_key_values=cache)
    with pytest.raises(ValueError, match="can't hold packed sequences"):
        model(ids[:1], cu_seq_lens_q=tensor([0, 3, 7]), past_key_values=cache)

    model(**prompts(), past_key_values=cache)
    with pytest.raises(ValueError, match=r"with \[4, 0\] tokens of padding"):
        model(ids, past_key_values=cache)
    with pytest.raises(ValueError, match=r"attention_mask must be \[2, 14\]"):
        model(**prompts(), past_key_values=cache)
    with pytest.raises(ValueError, match="batch_repeat_interleave"):
        model(ids[:1], past_key_values=cache)
    with pytest.raises(ValueError, match="minus the number"):
        cache.crop(3)
    with pytest.raises(ValueError, match="Call make_cache again"):
        model.bfloat16()(ids, past_key_values=cache)
    assert cache.get_seq_length() == 7
