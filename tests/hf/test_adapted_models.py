"""A model that an adapter has changed is copied, pickled and exported as a stock one is."""

import copy
import inspect
from unittest import mock

import pytest
import torch

from safeops.hf import make_cache, use_linear_attention
from tests.helpers import assert_near, run_python, tiny_model
from tests.hf.test_make_cache import generate, one_prompt, prompts
from tests.hf.test_packing import ROWS, assert_apart, pack
from tests.hf.test_reuse import assert_stock

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _no_grad(without_fla):
    with torch.no_grad():
        yield


@pytest.fixture(params=["make_cache", "use_linear_attention"])
def models(request):
    """An adapted model that has been used, and its stock twin."""
    stock = tiny_model("llama" if request.param == "make_cache" else "qwen3_5_text")
    ours = copy.deepcopy(stock)
    if request.param == "make_cache":
        generate(ours, prompts(), past_key_values=make_cache(ours, 2, 20))
    else:
        use_linear_attention(ours)
    return ours, stock


def without_norm(model, clone=copy.copy):
    twin, body = clone(model), clone(model.model)
    body._modules = body._modules | {"norm": torch.nn.Identity()}
    twin._modules = twin._modules | {"model": body}
    return twin


@pytest.mark.parametrize("clone", [copy.copy, torch.nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_its_own_modules(models, clone):
    (ours, stock), batch = models, pack(ROWS[:1], ["position_ids"])
    twin, expected = without_norm(ours, clone), without_norm(stock)
    assert_apart(twin(**batch, use_cache=False).logits, expected, batch, ROWS[:1])
    assert_near(ours(**prompts()).logits, stock(**prompts()).logits)


@pytest.mark.thorough
def test_a_shallow_copy_generates_with_its_own_modules_and_outlives_the_original():
    model = tiny_model()
    cache = make_cache(model, 1, 20)
    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = {"compile_config": config, "disable_compile": False}
    assert_stock(model, one_prompt(), cache, **options)
    twin = without_norm(model)
    del model
    cache.reset()
    assert_stock(twin, one_prompt(), cache, **options)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.quick_cases("*-False")
def test_the_base_model_exports(models, strict):
    (ours, stock), inputs = models, prompts() | {"use_cache": False}
    program = torch.export.export(ours.model, (), inputs, strict=strict)
    inputs["input_ids"] = inputs["input_ids"] + 1
    assert_near(program.module()(**inputs)[0], stock.model(**inputs)[0])
    assert list(program.state_dict) == list(stock.model.state_dict())


def test_an_exported_model_keeps_packed_samples_apart():
    stock, rows = tiny_model("qwen3_5_text"), [[2, 2, 9]]
    ours = use_linear_attention(copy.deepcopy(stock))
    first, second = (pack(x, ["position_ids"]) | {"use_cache": False} for x in ([[13]], rows))
    assert_apart(
        torch.export.export(ours, (), first).module()(**second).logits, stock, second, rows
    )


def test_transformers_takes_it_for_the_stock_model(models, tmp_path):
    ours, stock = models
    for name in "forward", "generate", "prepare_inputs_for_generation":
        assert inspect.signature(getattr(ours, name)) == inspect.signature(getattr(stock, name))
    assert inspect.signature(ours.model.forward) == inspect.signature(stock.model.forward)
    ours.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "eager"
    states = (model(**one_prompt(), output_hidden_states=True).hidden_states for model in models)
    assert_near(*map(torch.stack, states))
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(stock.device)
    assert type(loaded) is type(stock)
    assert loaded.config.architectures == [type(stock).__name__]
    assert_near(loaded(**prompts()).logits, stock(**prompts()).logits)


@pytest.mark.thorough
def test_a_pickle_opens_in_a_new_process(models, tmp_path):
    ours, _ = models
    torch.save((ours, prompts(), ours(**prompts()).logits), tmp_path / "model")
    script = (
        "import sys, torch\n"
        "model, inputs, logits = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(model(**inputs).logits, logits)\n"
        "print(type(model.model).__mro__[1].__name__)"
    )
    assert run_python("-c", script, tmp_path / "model").strip() in (
        "BaseModelMixin",
        "PackingMixin",
    )


def test_the_models_own_mask_function_still_serves_other_caches():
    from transformers.masking_utils import create_masks_for_generate

    model = tiny_model()
    model.create_masks_for_generate = own = mock.Mock(side_effect=create_masks_for_generate)
    assert_stock(model, prompts(), make_cache(model, 2, 20))
    assert own.call_count == 0
    generate(model, prompts(), cache_implementation="static")
    assert own.call_count == 12


def test_a_wrapped_text_model_is_refused_and_left_alone():
    model = tiny_model("qwen3_5_text")
    model.model.forward, classes = model.model.forward, [type(x) for x in model.modules()]
    with pytest.raises(NotImplementedError, match=r"Qwen3_5TextModel .* has its own forward"):
        use_linear_attention(model)
    assert [type(x) for x in model.modules()] == classes
