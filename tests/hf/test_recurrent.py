"""Each family with a recurrent or convolution mixer, against its stock model."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from safeops import CacheIndex, Engine
from safeops.hf import Decoder, make_cache, use_linear_attention
from safeops.hf.models import hybrids
from tests.helpers import DEVICE, assert_near, needs_triton, short_id
from tests.hf.test_hybrids import InFloat64, tokens
from tests.hf.test_packing import MARKS, ROWS, assert_apart, pack
from tests.hf.tiny import MAX_POSITIONS, tiny

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("without_fla")

TYPES = [
    x
    for x, spec in hybrids.MODELS.items()
    if x != "recurrent_gemma" and x in transformers.CONFIG_MAPPING
]
INDEXED = [x for x in TYPES if hybrids.MODELS[x].limit]
PACKED = [x for x in TYPES if x not in INDEXED]
CACHE = "past_key_values" if transformers.__version__.startswith("5.17") else "cache"
ONE_OF_EACH = ["kimi_linear", "bamba", "mamba", "lfm2", "minimax"]
QUICK = pytest.mark.quick_cases(*ONE_OF_EACH)
NGRAMS = {"ple_layer_ids": [1, 3], "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
SETTINGS = {"qwen4_moe_text": NGRAMS, "qwen4_exp_text": NGRAMS | {"eos_token_id": 5}}
SETTINGS["falcon_h1"] = {"mamba_rms_norm": False}  # With it, transformers 5.17 can't decode.
VARIANTS = [
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
    ("falcon_h1", {"mamba_rms_norm": True, "mamba_conv_bias": False}),
    ("bamba", {"time_step_limit": (0.2, 0.5)}),
    ("bailing_hybrid", {"kda_safe_gate": False}),
    ("qwen4_text", {"output_gate_type": "sigmoid"}),
]


def slow(*cases):
    return [pytest.param(x, marks=pytest.mark.slow) for x in cases]


def with_stock(model_type, dtype=torch.float32, backend="auto", **overrides):
    if model_type not in TYPES:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type == "glm5_next_text":  # It comes only inside its multimodal wrapper.
        stock = tiny("glm5_next", auto_class="AutoModelForImageTextToText")
    else:
        stock = tiny(model_type, **SETTINGS.get(model_type, {}) | overrides)
    stock.to(dtype).set_experts_implementation("eager")
    if model_type == "qwen4_exp_text":  # In transformers 5.17, its eager masks overflow to NaN.
        stock.set_attn_implementation("sdpa")
    for x in stock.modules():
        if hasattr(x, "decay_factors"):  # MiniMax's were rounded to float32.
            factors = [each.to(DEVICE) for each in x.decay_factors(x.slope_rate.cpu())]
            x.query_decay, x.key_decay, x.diagonal_decay = factors
    return use_linear_attention(copy.deepcopy(stock), backend=backend), stock


def train(model, ids, **inputs):
    logits = model.train()(ids, use_cache=False, **inputs).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, ids.roll(1))
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return logits, torch.cat([x.flatten() for x in gradients])


@pytest.mark.parametrize(
    ("model_type", "overrides"), [(x, {}) for x in TYPES] + VARIANTS, ids=short_id
)
@pytest.mark.quick_cases(*(f"{x}-plain" for x in ONE_OF_EACH))
def test_logits_and_gradients_are_stock(model_type, overrides):
    (ours, stock), ids = with_stock(model_type, torch.float64, **overrides), tokens(2, 70)
    mask = torch.arange(70, device=DEVICE) >= torch.tensor([[0], [5]], device=DEVICE)
    with InFloat64():
        results, expected = (train(x, ids, attention_mask=mask) for x in (ours, stock))
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, times=100)
    assert list(ours.state_dict()) == list(stock.state_dict())


@needs_triton
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [(x, {}) for x in [*ONE_OF_EACH, "falcon_h1", "zamba", "bailing_hybrid"]] + VARIANTS,
    ids=short_id,
)
@pytest.mark.slow
def test_the_kernels_train_as_the_stock_model_does(model_type, overrides):
    (ours, stock), ids = with_stock(model_type, backend="triton", **overrides), tokens(1, 9)
    for result, wanted in zip(train(ours, ids), train(stock, ids), strict=True):
        assert_near(result, wanted, times=10)


@pytest.mark.parametrize("model_type", TYPES)
@QUICK
@torch.no_grad()
def test_generate_gives_the_stock_logits(model_type):
    (ours, stock), ids = with_stock(model_type), tokens(2, 9)
    ids[1, :4] = 0
    options = {"attention_mask": ids > 0, "do_sample": False, "use_cache": True}
    options |= {"min_new_tokens": 4, "max_new_tokens": 4}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours = pickle.loads(pickle.dumps(ours))
    result, expected = (torch.stack(x.generate(ids, **options).logits) for x in (ours, stock))
    assert_near(result, expected, times=10)


def cache_of(outputs):
    (name,) = {"cache", "past_key_values", "cache_params"} & set(outputs.keys())
    return {name: outputs[name]}


@pytest.mark.parametrize(
    "model_type", ["kimi_linear", "bamba", "mamba", "zamba", "lfm2", "minimax"]
)
@torch.no_grad()
def test_a_cache_passes_between_our_layers_and_the_stock_ones(model_type):
    (ours, stock), ids = with_stock(model_type), tokens(2, 10)
    expected, cache = stock(ids).logits, cache_of(stock(ids[:, :5], use_cache=True))
    for model, start, end in (ours, 5, 8), (stock, 8, 9), (ours, 9, 10):
        positions = torch.arange(start, end, device=DEVICE)[None]
        logits = model(ids[:, start:end], position_ids=positions, **cache).logits
        assert_near(logits, expected[:, start:end], times=10)


@pytest.mark.parametrize("model_type", ["kimi_linear", "bamba", "jamba", "lfm2"])
@pytest.mark.thorough
def test_guessed_tokens_are_rolled_back(model_type):
    pytest.importorskip("transformers", minversion="5.27")
    (ours, stock), ids = with_stock(model_type), tokens(1, 4).repeat(1, 3)
    options = {"max_new_tokens": 8, "do_sample": False}
    guessing = ours.generate(ids, prompt_lookup_num_tokens=3, **options)
    assert torch.equal(guessing, stock.generate(ids, **options))


@pytest.mark.parametrize("model_type", PACKED)
@QUICK
@torch.no_grad()
def test_packed_samples_stay_apart(model_type):
    ours, stock = with_stock(model_type)
    for mark, rows in zip(MARKS, [ROWS, ROWS, [[7, 1, 8]]], strict=True):
        batch = pack(rows, [mark])
        assert_apart(ours(**batch).logits, stock, batch, rows, times=10)


@pytest.mark.parametrize(
    "model_type", ["bamba", *slow("kimi_linear", "mamba", "mamba2", "jamba", "lfm3", "minimax")]
)
@pytest.mark.thorough
def test_one_graph_trains_on_every_packed_layout(model_type):
    (ours, _), counter = with_stock(model_type), CompileCounterWithBackend("aot_eager")
    ours.set_experts_implementation("batched_mm")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for rows in [[5, 1, 4]], [[2, 8]]:
        batch = pack(rows, ["position_ids"])
        ids = batch.pop("input_ids")
        results, expected = (train(x, ids, **batch) for x in (compiled, ours))
        for result, wanted in zip(results, expected, strict=True):
            assert_near(result, wanted, times=10)
    assert counter.frame_count == 1


@pytest.mark.parametrize("model_type", INDEXED)
@pytest.mark.quick_cases("qwen4_exp_text")
@torch.no_grad()
def test_a_family_with_an_indexer_refuses_packing_and_long_caches(model_type):
    ours, stock = with_stock(model_type)
    for mark in MARKS:
        with pytest.raises(NotImplementedError, match=r"can't keep packed samples apart.*indexer"):
            ours(**pack(ROWS[:1], [mark]))
    with pytest.raises(NotImplementedError, match="indexer"):
        Decoder(stock, 1, MAX_POSITIONS + 1)


@pytest.mark.parametrize("model_type", TYPES)
@QUICK
@torch.no_grad()
def test_a_decoder_goes_on_from_padded_and_packed_tokens(model_type):
    (_, stock), ids = with_stock(model_type), tokens(2, 9)
    decoder, expected = Decoder(stock, 2, 16), stock(ids).logits
    positions = torch.tensor([[0, 1, 2, 3], [-1, -1, 0, 1]], device=DEVICE)
    logits = decoder(ids.gather(1, positions.clamp(min=0)), positions)
    assert_near(logits[:, -1], expected[[0, 1], [3, 1]], times=10)
    rows, columns = torch.tensor([[1] * 6 + [0] * 4, [*range(2, 8), *range(4, 8)]], device=DEVICE)
    offsets = torch.tensor([0, 6, 10], device=DEVICE)
    index = CacheIndex(columns[None], rows[[0, -1]], cu_seqlens=offsets)
    assert_near(decoder(ids[rows, columns][None], index)[0], expected[rows, columns], times=10)
    assert_near(decoder(ids[:, 8:], torch.tensor([8], device=DEVICE)), expected[:, 8:], times=10)


@pytest.mark.parametrize("model_type", TYPES)
@QUICK
@torch.no_grad()
def test_an_engine_and_our_cache_in_generate_give_the_stock_tokens(model_type):
    (ours, stock), ids = with_stock(model_type, torch.float64), tokens(2, 7)
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 96}
    expected = stock.generate(ids, use_cache=False, min_new_tokens=5, **options)
    cache = {CACHE: make_cache(ours, 2, 16)}
    assert torch.equal(ours.generate(ids, min_new_tokens=5, **cache, **options), expected)
    completions = Engine(ours, max_length=32).generate(ids.tolist(), **options)
    for completion, row in zip(completions, expected[:, 7:].tolist(), strict=True):
        assert completion.tokens[:-1] == row[: len(completion.tokens) - 1]


@torch.no_grad()
def test_an_n_gram_reaches_back_to_the_end_token_and_no_further():
    (_, stock), ids = with_stock("qwen4_exp_text"), tokens(1, 9)
    ids[0, [0, 3, 4]] = stock.config.eos_token_id
    decoder, positions = Decoder(stock, 1, 16), torch.arange(9, device=DEVICE)
    logits = [decoder(ids[:, part], positions[part]) for part in positions.split([1, 4, 1, 3])]
    assert_near(torch.cat(logits, 1), stock(ids).logits, times=10)


@pytest.mark.parametrize("param", [-200.0, 0.0, 200.0])  # which give decays of 1, between, and 0
@torch.no_grad()
def test_recurrent_gemma_decodes_at_any_decay(param):
    model, ids = tiny("recurrent_gemma"), tokens(1, 8)
    model.model.layers[0].temporal_block.rg_lru.recurrent_param.fill_(param)
    decoder, positions = Decoder(model, 1, 8), torch.arange(8, device=DEVICE)
    logits = [decoder(ids[:, part], positions[part]) for part in positions.split([7, 1])]
    assert_near(torch.cat(logits, 1), model(ids, use_cache=False).logits, times=10)


@torch.no_grad()
def test_marks_reach_our_cache_through_a_head_that_drops_them():
    (ours, stock), ids = with_stock("mamba"), tokens(1, 4)
    cache, positions = make_cache(ours, 1, 8), torch.arange(4, device=DEVICE)[None]
    cache = {"cache" if CACHE == "cache" else "cache_params": cache}
    with pytest.raises(ValueError, match="packed sequences"):
        ours(ids, seq_idx=positions // 2, **cache)
    assert_near(ours(ids, position_ids=positions, **cache).logits, stock(ids).logits)


@pytest.mark.parametrize("model_type", ["lfm2", *slow("mamba", "minimax", "qwen4_text")])
@pytest.mark.thorough
@torch.no_grad()
def test_a_compiled_call_that_cant_refuse_leaves_nan_in_packed_rows(model_type):
    (ours, _), batch = with_stock(model_type), pack([[4], [2, 2]], ["position_ids"])
    ours.set_experts_implementation("batched_mm")
    outputs = torch.compile(ours, fullgraph=True, backend="eager")(**batch)
    logits = ours(tokens(2, 1), **cache_of(outputs)).logits
    assert logits[0].isfinite().all()
    assert logits[1].isnan().all()
    assert outputs.logits[1].isnan().all() == (model_type in INDEXED)


@pytest.mark.parametrize("model_type", ["mamba", "mamba2"])
@torch.no_grad()
def test_a_mask_of_pairs_marks_samples_in_a_model_without_attention(model_type):
    (ours, stock), batch = with_stock(model_type), pack([[4, 3]], ["seq_idx"])
    mask = (batch["seq_idx"] == batch["seq_idx"].T).tril()[None, None]
    assert_apart(ours(batch["input_ids"], attention_mask=mask).logits, stock, batch, [[4, 3]])


@pytest.mark.parametrize(
    ("model_type", "part"),
    [("kimi_linear", "forget_gate"), ("bamba", "norm"), ("mamba", "dt_proj")],
)
@torch.no_grad()
def test_a_hooked_part_is_called(model_type, part):
    (ours, stock), ids, calls = with_stock(model_type), tokens(1, 5), []
    module = next(x for name, x in ours.named_modules() if name.endswith(f".{part}"))
    module.register_forward_hook(lambda *_: calls.append(part))
    assert_near(ours(ids).logits, stock(ids).logits, times=10)
    assert calls == [part]


@pytest.mark.parametrize("model_type", ["mamba", "jamba", "zamba2"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.quick_cases("False-jamba")
def test_packed_samples_reach_a_checkpointed_layer(model_type, reentrant):
    (ours, _), batch = with_stock(model_type), pack([[30, 40]], ["position_ids"])
    checkpointed, gradients = copy.deepcopy(ours), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in checkpointed, ours:
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
        )
    assert_near(*gradients)


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs" / "hybrids.md").read_text()
    assert [x for x in hybrids.MODELS if f"`{x}`" not in page] == []
