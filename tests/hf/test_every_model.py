"""Every causal type in the installed transformers is served rightly, or refused with the reason."""

import copy
import inspect
import re

import pytest
import torch

from safeops import CacheIndex, Engine, KVCache
from safeops.hf import Decoder, make_cache
from safeops.hf.models import MODELS, REFUSED, WRAPPERS, find_spec, spec_of
from safeops_bench.harness.tolerance import MODEL_TOLERANCE
from tests.helpers import DEVICE
from tests.hf.tiny import VOCAB, WINDOW, causal_types, tiny

transformers = pytest.importorskip("transformers")

LENGTH = 3 * WINDOW + 1
IMAGE_TEXT = "AutoModelForImageTextToText"
QUICK = ("granite", "qwen2_moe", "opt", "bloom")


def slow_but(quick, model_types):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in model_types]


def image_text_types():
    """Those in our tables that `AutoModelForImageTextToText` loads."""
    loaded = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return [name for name in loaded if name in WRAPPERS or name in MODELS]


@pytest.fixture(autouse=True)
def _no_grad(without_fla):
    with torch.no_grad():
        yield


def tensor(values):
    return torch.tensor(values, device=DEVICE)


@torch.no_grad()
def own_logits(model, tokens):
    """The model's logits for one sequence by itself, with no cache."""
    ids = torch.as_tensor(tokens, device=DEVICE)[None]
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]


def assert_same(result, expected):
    """Token by token, so that one wrong token can't hide among right ones."""
    assert result.shape == expected.shape
    errors = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() <= MODEL_TOLERANCE, f"the tokens' relative errors are {errors}"


def some_sequences(model):
    sequences = torch.randint(3, VOCAB, (3, LENGTH)).to(DEVICE)
    return sequences, torch.stack([own_logits(model, x) for x in sequences])


def check_padded(model):
    """A prefill padded on either side, and then single tokens."""
    (sequences, expected), decoder = some_sequences(model), Decoder(model, 3, LENGTH)
    rows, both = tensor([2, 0]), tensor([[0], [1]])
    positions = tensor([[*range(12)], [-1] * 6 + [0, 1, 2, 3, -1, -1]])
    for _ in range(4):
        live = positions >= 0
        logits = decoder(sequences[both, positions], CacheIndex(positions, rows))
        assert_same(logits[live], expected[both, positions][live])
        positions = positions.amax(1, keepdim=True) + 1


def check_packed(model):
    """On pages, prefills sit beside decodes, an idle sequence and spare tokens."""
    (sequences, expected), decoder = some_sequences(model), Decoder(model, 3, LENGTH, page_size=4)
    pages = decoder.make_allocator()
    for ids, counts in [([0, 1], [9, 2]), ([1, 0, 2], [1, 0, 11]), ([2, 0, 1], [1, 4, 7])]:
        index, count = pages.reserve(ids, counts, batch_size=3, length=12, packed=True), sum(counts)
        fed = tensor(ids).repeat_interleave(tensor(counts)), index.positions[0, :count]
        tokens = torch.nn.functional.pad(sequences[fed], (0, 12 - count))[None]
        assert_same(decoder(tokens, index)[0, :count], expected[fed])


def check_engine(model):
    """One prompt is prefilled in two steps, and another starts with a page of it."""
    ids = torch.randint(3, VOCAB, (20,)).tolist()
    prompts = [ids[:14], ids[14:17], ids[:6] + ids[17:]]
    engine = Engine(
        model, max_batch_size=2, max_length=32, page_size=4, max_batch_tokens=12, compile=False
    )
    assert_greedy(engine, model, prompts)


def assert_greedy(engine, model, prompts):
    completions = engine.generate(prompts, max_new_tokens=4, do_sample=False)
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = own_logits(model, prompt + completion.tokens[:-1])[len(prompt) - 1 :]
        logprobs, tokens = logits.log_softmax(1).cpu().max(1)
        assert completion.tokens == tokens.tolist()
        torch.testing.assert_close(torch.tensor(completion.logprobs), logprobs, rtol=0, atol=1e-3)


def check_generate(model):
    """`generate` on our cache, with one prompt padded on its left."""
    prompts, padding = torch.randint(3, VOCAB, (2, 9)).to(DEVICE), [0, 6]
    cache = make_cache(served := copy.deepcopy(model), 2, LENGTH)
    outputs = served.generate(
        input_ids=prompts,
        attention_mask=(torch.arange(9, device=DEVICE) >= tensor(padding)[:, None]).long(),
        past_key_values=cache,
        generation_config=transformers.GenerationConfig(
            min_new_tokens=4,
            max_new_tokens=4,
            use_cache=True,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        ),
    )
    for row, start in enumerate(padding):
        expected = own_logits(model, outputs.sequences[row, start:-1])[-4:]
        assert_same(torch.stack(outputs.logits)[:, row], expected)


CHECKS = (check_padded, check_packed, check_engine, check_generate)


def assert_refused(model, reason):
    for adapter in (Decoder, make_cache, lambda model, *_: Engine(model, max_length=LENGTH)):
        with pytest.raises(NotImplementedError, match=f"can't serve .*{re.escape(reason)}"):
            adapter(model, 2, LENGTH)


def refusal_of(model):
    """The reason that our tables give, or "" if they say that it is served."""
    if find_spec(model.config) is None:
        return REFUSED[model.config.model_type]
    return "" if calls_the_interface(model) else "doesn't call transformers' attention interface"


def calls_the_interface(model):
    """These three didn't in transformers 5.17."""
    is_late = model.config.model_type in ("codegen", "falcon", "gptj")
    return not is_late or hasattr(inspect.getmodule(model), "ALL_ATTENTION_FUNCTIONS")


def assert_served_or_refused(model):
    if reason := refusal_of(model):
        assert_refused(model, reason)
    else:
        for check in CHECKS:
            check(model)


@pytest.mark.parametrize("model_type", slow_but(QUICK, causal_types()))
def test_each_causal_type_is_served_rightly_or_refused(model_type):
    assert_served_or_refused(tiny(model_type))


@pytest.mark.parametrize("model_type", slow_but(["qwen2_moe"], causal_types()))
def test_each_causal_type_with_its_default_features(model_type):
    """As in most checkpoints, some windows are off, and some kinds of layer are missing."""
    assert_served_or_refused(tiny(model_type, features=False))


@pytest.mark.parametrize("model_type", slow_but(["llava"], image_text_types()))
def test_each_wrapper_is_served_rightly_for_text(model_type):
    assert_served_or_refused(tiny(model_type, auto_class=IMAGE_TEXT))


@pytest.mark.parametrize("model_type", slow_but(["qwen2_moe"], causal_types()))
def test_a_decode_step_compiles_whole(model_type):
    model = tiny(model_type)
    if refusal_of(model) or spec_of(model).needs_host is True:
        pytest.skip("it is refused, or reads tensors on the host")
    (sequences, expected), decoder = some_sequences(model), Decoder(model, 3, LENGTH)
    positions = torch.arange(LENGTH, device=DEVICE).repeat(3, 1)
    decoder(sequences[:, :-2], positions[:, :-2])
    step = torch.compile(decoder, fullgraph=True, backend="eager")
    for column, stance in (-2, "default"), (-1, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            logits = step(sequences[:, [column]], positions[:, [column]])
        assert_same(logits, expected[:, [column]])


@pytest.mark.parametrize(
    ("model_type", "missed"),
    [("gemma2", "softcap"), ("gpt_oss", "sinks"), ("granite", "scale")],
)
def test_the_walk_notices_a_missed_feature(model_type, missed, monkeypatch):
    attend = KVCache.forward
    monkeypatch.setattr(KVCache, "forward", lambda *x, **kw: attend(*x, **kw | {missed: None}))
    with pytest.raises(AssertionError, match="relative errors"):
        check_padded(tiny(model_type))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def long_rope(length):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    scales = {"short_mscale": 1.2, "long_mscale": 1.4}
    return rope("longrope", original_max_position_embeddings=length, **factors | scales)


SERVED_OPTIONS = [
    ("cohere2_moe", {"mlp_layer_types": ["dense", "sparse"] * 2, "expert_selection_fn": "sigmoid"}),
    ("ergo", {"global_attention_scale": 1.7}),
    ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 4}),
    ("falcon", {"new_decoder_architecture": True}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "num_kv_heads": 4, "bias": True}),
    ("gpt_bigcode", {"multi_query": False, "scale_attn_weights": False}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("granite_swa", {"layer_rope_theta": [1e4, 0, 1e2, 1e4]}),
    ("granite_swa", rope("dynamic", factor=2.0)),
    ("hunyuan_v1_dense", rope("dynamic", factor=1.0, alpha=1000.0)),
    ("laguna", {"num_attention_heads_per_layer": [4, 8, 4, 8], "gating": "per-element"}),
    ("minimax_m3_vl_text", {"index_topk_blocks": 8}),
    ("ministral3", {"sliding_window": None}),
    ("mllama", {"cross_attention_layers": [1]}),
    ("moshi", rope("dynamic", factor=2.0)),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    ("phimoe", long_rope(64)),
    ("stablelm", {"use_parallel_residual": True}),
]
REFUSED_OPTIONS = [
    ("bert", {"is_decoder": False}, "not causal"),
    ("bert", {"add_cross_attention": True}, "cross-attention"),
    ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "the last one"),
    ("falcon", {"alibi": True}, "attention"),
    ("minimax_m3_vl_text", {"index_topk_blocks": 3}, "leaves some keys out past 12 tokens"),
    ("moshi", {"sliding_window": WINDOW}, "that its masks ignore"),
    ("olmoe", {"sliding_window": WINDOW}, "that its masks ignore"),
    ("opt", {"max_position_embeddings": 8}, "no position embeddings past 8"),
    ("phimoe", long_rope(8), "past 8 tokens"),
]


def tiny_if_installed(model_type, options):
    if model_type not in causal_types():
        pytest.skip("this transformers lacks it")
    if model_type == "gpt_bigcode" and not hasattr(torch.jit, "script"):
        pytest.importorskip("transformers", "5.18", reason="it imports what this torch has dropped")
    return tiny(model_type, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(("model_type", "options"), SERVED_OPTIONS)
def test_options_that_are_off_by_default(model_type, options):
    assert_served_or_refused(tiny_if_installed(model_type, options))


@pytest.mark.parametrize(("model_type", "options", "reason"), REFUSED_OPTIONS)
def test_options_that_are_refused(model_type, options, reason):
    assert_refused(tiny_if_installed(model_type, options), reason)
