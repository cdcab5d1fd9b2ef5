"""`Engine`, `Decoder` and `make_cache` take models as training leaves them, and change nothing."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from safeops import Engine
from safeops.engine.models import can_be_recorded
from safeops.hf import Decoder, make_cache, use_linear_attention
from tests.engine.stock import assert_logprobs, assert_stock, small_engine, some_prompts
from tests.helpers import DEVICE, assert_near, tiny_model, tiny_variant

pytest.importorskip("transformers")


def with_adapter(model, kind="LoraConfig", **options):
    """Its adapter is far from the identity."""
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, getattr(peft, kind)(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 8
    return model


def prepared(model):
    accelerate = pytest.importorskip("accelerate")
    try:
        return accelerate.Accelerator(mixed_precision="bf16").prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def checkpointed(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def with_wrapped_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = torch.compile(layers[0], backend="eager"), checkpoint_wrapper(layers[1])
    return model


WRAPPERS = {
    "checkpointed": checkpointed,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled_forward": with_compiled_forward,
    "wrapped_layers": with_wrapped_layers,
    "lora": lambda model: with_adapter(checkpointed(model), lora_dropout=0.5),
    "lora_head": lambda model: with_adapter(model, modules_to_save=["lm_head", "embed_tokens"]),
    "compiled_lora": lambda model: torch.compile(with_adapter(model), backend="eager"),
    "dora": lambda model: with_adapter(model, use_dora=True, lora_dropout=0.5),
    "adalora": lambda model: with_adapter(model, "AdaLoraConfig", total_step=9),
    "ia3": lambda model: with_adapter(model, "IA3Config", feedforward_modules=["down_proj"]),
    "loha": lambda model: with_adapter(model, "LoHaConfig", module_dropout=0.5),
    "lokr": lambda model: with_adapter(model, "LoKrConfig"),
    "oft": lambda model: with_adapter(model, "OFTConfig", oft_block_size=4),
    "vera": lambda model: with_adapter(model, "VeraConfig", r=4),
}


def snapshot(model):
    return [
        (x, type(x), x.training, dict(x._forward_hooks), vars(x).get("forward"))
        for x in model.modules()
    ]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model_in_training(wrapper):
    model, prompts = WRAPPERS[wrapper](tiny_model(attention_dropout=0.5)).train(), some_prompts()
    before, ids = snapshot(model), torch.tensor(prompts[:1], device=DEVICE)
    completions = small_engine(model).generate(prompts, max_new_tokens=4)
    with torch.no_grad():
        logits = Decoder(model, 1, 32)(ids, torch.arange(21, device=DEVICE))
    assert snapshot(model) == before
    with torch.compiler.set_stance("force_eager"):
        model(ids, labels=ids).loss.backward()
        assert_logprobs(model.eval(), prompts, completions)
        assert_near(logits, model(ids).logits)


@torch.no_grad()
def test_a_compiled_decoder_of_a_model_in_training():
    model, ids = WRAPPERS["lora"](tiny_model()).train(), torch.tensor([[5, 6]], device=DEVICE)
    step = torch.compile(Decoder(model, 1, 8), fullgraph=True, backend="eager")
    logits = [step(ids, ids - 5) for _ in range(2)]
    assert all(module.training for module in model.modules())
    assert_near(torch.cat(logits), model.eval()(ids.expand(2, -1)).logits)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("how", ["accelerate", "accelerate_lora", "ambient"])
def test_mixed_precision(model_type, how):
    model, prompts = tiny_model(model_type, initializer_range=0.05), some_prompts()
    model = with_adapter(model) if "lora" in how else model
    model, dtypes = model if how == "ambient" else prepared(model), set()
    engine, ids = small_engine(model), torch.tensor(prompts[:1], device=DEVICE)
    with (
        model.lm_head.register_forward_hook(lambda _, args, logits: dtypes.add(logits.dtype)),
        torch.autocast(DEVICE, torch.bfloat16, enabled=how == "ambient"),
        torch.no_grad(),
    ):
        assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=4), tolerance=0.03)
        logits, expected = Decoder(model, 1, 32)(ids, ids.new_tensor(range(21))), model(ids).logits
    assert dtypes == {torch.bfloat16, engine._caches.layers[1].keys.dtype} == {torch.bfloat16}
    assert logits.dtype == expected.dtype
    assert_near(logits, expected, torch.bfloat16, times=3)


def test_a_model_inside_a_trainer(tmp_path):
    transformers, ids = pytest.importorskip("transformers"), torch.arange(3, 11)
    model, found = with_adapter(tiny_model(initializer_range=0.05), lora_dropout=0.5), []
    engine = small_engine(model)

    class Rollouts(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            found.append(engine.generate([ids]))

    options = {"max_steps": 2, "bf16": True, "gradient_checkpointing": True, "learning_rate": 0.01}
    options |= {"use_cpu": DEVICE == "cpu", "save_strategy": "no", "report_to": []}
    arguments, rows = (
        transformers.TrainingArguments(tmp_path, **options),
        [{"input_ids": ids, "labels": ids}],
    )
    try:
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Rollouts()]).train()
    finally:
        pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    assert found[0] != found[1]
    assert_logprobs(model.eval(), [ids.tolist()], found[1], tolerance=0.03)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_an_optimizer_step_is_seen_and_records_nothing(model_type, recordings):
    model = tiny_model(model_type)
    model = checkpointed(use_linear_attention(model) if model_type != "llama" else model).train()
    engine, optimizer = (
        small_engine(model, compile=True),
        torch.optim.AdamW(model.parameters(), 0.05),
    )
    prompts, ids, counts = some_prompts(), torch.randint(97, (2, 9), device=DEVICE), set()
    for _ in range(3):
        with torch.inference_mode():
            completions = engine.generate(prompts, do_sample=True, max_new_tokens=4)
        assert_logprobs(model, prompts, completions)
        counts.add(len(recordings))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(counts) == 1


def test_a_recording_never_outlives_what_it_recorded(recordings):
    model, prompts = with_adapter(tiny_model()).eval(), some_prompts()[:2]
    engine, stock = small_engine(model, compile=True), model.get_base_model()

    def check():
        assert_logprobs(model, prompts, assert_stock(engine, model, prompts, max_new_tokens=3))

    check()
    with model.disable_adapter():
        check()
    check()
    stock.model.layers[0].mlp.down_proj.scaling["default"] = 5.0
    check()
    model.merge_adapter()
    check()
    stock.lm_head.weight.data = stock.lm_head.weight.data.flip(0)
    check()
    with stock.model.norm.register_forward_hook(lambda _, args, hidden: -hidden):
        check()
    stock.model.layers[1] = copy.deepcopy(tiny_model().model.layers[1])
    check()
    model.double()
    check()


@pytest.fixture
def traced_only(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


@pytest.mark.parametrize("part", ["mlp", "self_attn.q_proj"])
@pytest.mark.quick_cases("mlp")
def test_a_hooked_layer_does_not_get_another_layers_graph(part, traced_only):
    model, prompts = tiny_model(), some_prompts()[:2]
    model.model.layers[1].get_submodule(part).register_forward_hook(lambda _, args, out: -out)
    engine = small_engine(model, compile=True)
    assert_logprobs(model, prompts, assert_stock(engine, model, prompts))


def test_a_layer_with_a_graph_break_runs_uncompiled(traced_only):
    model, prompts = tiny_model(), some_prompts()[:2]
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = torch.compiler.disable(layer.mlp.act_fn.forward)
    with pytest.warns(UserWarning, match="layers uncompiled") as caught:
        completions = small_engine(model, compile=True).generate(prompts, max_new_tokens=4)
    assert sum("uncompiled" in str(x.message) for x in caught) == 1
    assert_logprobs(model, prompts, completions)


@pytest.mark.filterwarnings("ignore:Engine runs this model's layers uncompiled")
def test_dora_is_right_whether_or_not_torch_can_trace_it(traced_only):
    model, prompts = with_adapter(tiny_model(), use_dora=True).eval(), some_prompts()[:2]
    completions = small_engine(model, compile=True).generate(prompts, max_new_tokens=4)
    assert_logprobs(model, prompts, completions)


def test_what_needs_the_host_is_not_recorded_by_default():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    model(torch.tensor([[3]], device=DEVICE), output_hidden_states=True)
    assert can_be_recorded(model)
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        assert not can_be_recorded(model)
    assert can_be_recorded(with_adapter(model))
    assert not can_be_recorded(with_adapter(tiny_model(), trainable_token_indices=[3]))
    solving = {"oft_block_size": 8, "use_cayley_neumann": False}
    assert not can_be_recorded(with_adapter(tiny_model(), "OFTConfig", **solving))
    model = tiny_variant("mixtral")
    assert can_be_recorded(model)
    model.set_experts_implementation("batched_mm")  # which copies weights for each token
    assert not can_be_recorded(model)


@pytest.mark.parametrize("training", [False, True])
def test_train_and_eval_during_a_stream(training):
    model = tiny_variant("gpt2", resid_pdrop=0.5)
    engine, options = small_engine(model), {"max_new_tokens": 9, "eos_token_id": []}
    expected = engine.generate([[5, 6]], **options)[0].logprobs
    model.train(not training)
    first = next(stream := engine.stream([[5, 6]], **options))
    model.train(training)
    assert [x.logprob for x in (first, *stream)] == expected
    assert {module.training for module in model.modules()} == {training}


def test_n_comes_from_the_generation_config():
    model = tiny_model()
    model.generation_config.update(do_sample=True, num_return_sequences=3)
    assert [len(small_engine(model).generate([[5]], n=n)) for n in (None, 1)] == [3, 1]


def test_a_peft_models_own_generation_config():
    model = with_adapter(tiny_model())
    model.generation_config = copy.deepcopy(model.generation_config)
    model.generation_config.max_new_tokens = 2
    assert len(small_engine(model).generate([[5]], eos_token_id=[])[0].tokens) == 2


@pytest.mark.parametrize(
    "make", [Engine, lambda x: Decoder(x, 1, 8), lambda x: make_cache(x, 1, 8)]
)
def test_adapters_that_work_outside_the_layers_are_refused(make):
    peft = pytest.importorskip("peft")
    prefix = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(NotImplementedError, match="PROMPT_TUNING adapter"):
        make(peft.get_peft_model(tiny_model(), prefix))
    with pytest.raises(NotImplementedError, match="activated LORA"):
        make(with_adapter(tiny_model(), alora_invocation_tokens=[5]))


@pytest.mark.parametrize("wrapper", ["compiled_forward", "compiled", "lora", "accelerate"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.quick_cases("llama-*")
def test_make_cache_takes_them_too(wrapper, model_type):
    model = WRAPPERS.get(wrapper, prepared)(tiny_model(model_type, initializer_range=0.05)).eval()
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    options |= {"disable_compile": True, "input_ids": torch.tensor([[5, 6, 7]], device=DEVICE)}
    cache = make_cache(model, 1, 16)
    for _ in range(2):
        with torch.compiler.set_stance("force_eager"):
            expected = model.generate(**options)
        result = model.generate(**options, past_key_values=cache)
        dtype = torch.bfloat16 if wrapper == "accelerate" else torch.float32
        assert_near(result.logits[0], expected.logits[0], dtype, times=3)
        assert cache.get_seq_length() == result.sequences.shape[1] - 1
        options["input_ids"] = result.sequences


def test_an_adapter_on_the_weights_of_experts_is_applied():
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    config = peft.LoraConfig(**targets, init_lora_weights=False)
    model, prompts = peft.get_peft_model(tiny_variant("mixtral"), config).eval(), [[5, 6, 7], [8]]
    engine = small_engine(model)
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=3))
    with model.disable_adapter():
        assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=3))
