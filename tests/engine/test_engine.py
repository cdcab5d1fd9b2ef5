"""The engine gives `generate`'s tokens, however it schedules them."""

import copy
import gc
import tracemalloc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

from safeops import Engine
from safeops.engine import pools, scheduler
from safeops.engine.models import can_be_recorded
from safeops.engine.scheduler import Scheduler
from safeops.hf.models import WRAPPERS
from safeops.nn import Attention, GatedDeltaNet, LinearAttention
from tests.cache.mirror import FP8
from tests.engine.stock import (
    assert_logprobs,
    assert_stock,
    counting_tokens,
    small_engine,
    some_prompts,
    stock_logprobs,
    stock_tokens,
)
from tests.helpers import DEVICE, MODEL_TYPES, needs_triton, spy, tiny_model, tiny_variant
from tests.hf.test_multimodal import wrapper
from tests.hf.tiny import tiny

transformers = pytest.importorskip("transformers")

KINDS = ["llama", "mistral", "gemma2", "qwen3_5_text"]  # no window, all, some, and recurrent states


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_type(model_type):
    model, prompts = tiny_variant(model_type), some_prompts()
    completions = assert_stock(small_engine(model, num_pages=8), model, prompts, n=2)
    assert_logprobs(model, prompts, completions[1::2])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.quick_cases(*KINDS)
def test_each_model_type_from_recordings(model_type, recordings):
    model, prompts = tiny_variant(model_type), some_prompts()
    engine = small_engine(model, num_pages=8, compile=True)
    assert_logprobs(model, prompts, assert_stock(engine, model, prompts, n=2)[1::2])
    assert len(recordings) == 3 + 2  # shapes of steps, and a sampler for each batch size


@pytest.mark.parametrize("model_type", sorted(WRAPPERS))
@pytest.mark.quick_cases("gemma4")
def test_each_wrapper_from_recordings(model_type, recordings):
    model, prompts = wrapper(model_type), [[5, 6, 7, 8, 9, 10, 11], [12]]
    engine = small_engine(model, max_batch_size=1, compile=can_be_recorded(model))
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=2, eos_token_id=[]))


@pytest.mark.thorough
def test_layers_that_share_keys_compile_once_for_all_shapes(monkeypatch):
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **given: compile(f, **given | {"backend": counter, "options": None}),
    )
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    model, prompts = tiny("gemma4_text", **layers, num_kv_shared_layers=1), [[5, 6, 7], [8]]
    engine = small_engine(model, max_batch_size=16, max_batch_tokens=256, compile=True)
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=2, eos_token_id=[]))
    assert counter.frame_count == 2 * 3  # for one token, a batch, and packed tokens


@pytest.mark.thorough
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("model_type", "backend"),
    [("qwen2", "auto"), ("qwen2", "torch"), ("gemma2", "auto"), ("qwen3_5_text", "auto")],
)
def test_a_compiled_model_of_16_bits(model_type, backend):
    """Its linear layers run on our kernels, unless the back end is PyTorch. Qwen2's have biases."""
    from safeops_kernels.projection import launch

    model, prompts = tiny_variant(model_type, initializer_range=0.05).half(), some_prompts()
    for name, x in model.named_parameters():
        if name.endswith("proj.bias"):
            x.data.normal_()
    engine, exact = small_engine(model, compile=True, backend=backend), copy.deepcopy(model).float()
    counts = [13] + [4] * (len(prompts) - 1)  # so that one ends alone
    with spy(launch, "project") as project:
        completions = engine.generate(
            prompts, max_new_tokens=counts, do_sample=True, eos_token_id=[]
        )
    assert project.called == (backend == "auto")
    for prompt, x in zip(prompts, completions, strict=True):
        ids = torch.tensor([[*prompt, *x.tokens]], device=DEVICE)
        expected = exact(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        assert x.logprobs == pytest.approx(expected[-len(x.tokens) :].tolist(), abs=1e-2)


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize("ahead", [False, True], ids=["in_step", "ahead"])
@pytest.mark.quick_cases("ahead-*")
def test_any_scheduling(model_type, ahead, monkeypatch):
    """Seeded samples, end tokens and penalties too: each request gets what it gets alone."""
    monkeypatch.setattr("safeops.engine.call.runs_ahead", lambda runner: ahead)
    model, text = tiny_variant(model_type).double(), some_prompts()[0]
    prompt = st.builds(
        lambda shared, own: text[:shared] + own,
        st.sampled_from([0, 5, 8, 17]),
        st.lists(st.integers(3, 4), min_size=1, max_size=5),
    )
    request = st.tuples(
        prompt, st.integers(1, 9), st.sampled_from([0.0, 1.0]), st.sampled_from([1.0, 3.0])
    )
    sizes = st.fixed_dictionaries(
        {
            "max_batch_size": st.integers(1, 9),
            "max_batch_tokens": st.sampled_from([9, 12, 64]),
            "page_size": st.sampled_from([1, 3, 4]),
        }
    )
    common = {"eos_token_id": list(range(3, 97, 9)), "do_sample": True, "seed": 7, "top_k": 0}

    def run(engine, requests, n):
        prompts, counts, temperatures, penalties = zip(*requests, strict=True)
        each = {"temperature": temperatures, "repetition_penalty": penalties}
        return engine.generate(prompts, max_new_tokens=counts, n=n, **each, **common)

    @settings(max_examples=15)
    @given(st.lists(request, min_size=1, max_size=5), st.integers(1, 3), sizes, st.integers(0, 6))
    def check(requests, n, sizes, spare_pages):
        monkeypatch.setattr(scheduler, "MOST_MIXED", [0, 1, 64][spare_pages % 3])
        monkeypatch.setattr(scheduler, "GROUPS", [16, 2][spare_pages % 2])
        longest = max(len(prompt) + count - 1 for prompt, count, _, _ in requests)
        pages = -(-longest // sizes["page_size"]) + spare_pages
        engine, alone = small_engine(model, num_pages=pages, **sizes), Engine(model, compile=False)
        expected = [x for request in requests for x in run(alone, [request], n)]
        with spy(pools.Pages, "__init__") as made:
            completions = run(engine, requests, n)
        assert [(x.tokens, x.finish_reason) for x in completions] == [
            (x.tokens, x.finish_reason) for x in expected
        ]
        assert_logprobs(model, [x[0] for x in requests for _ in range(n)], completions)
        assert made.call_args.args[0].free().tolist() == engine._caches.pages

    check()


@pytest.mark.parametrize("model_type", KINDS)
def test_preemption_changes_nothing(model_type, runs_ahead):
    window = {"sliding_window": 9} if model_type in ("mistral", "gemma2") else {}
    model, prompts = tiny_variant(model_type, **window), [[5, 6], [7], [8, 9, 10], [5, 6]]
    engine = small_engine(model, num_pages=5 if model_type == "mistral" else 6, max_batch_size=4)
    with spy(Scheduler, "_make_room") as preempt:
        options = {"max_new_tokens": 20, "eos_token_id": [96], "repetition_penalty": 1.5}
        assert_logprobs(model, prompts, assert_stock(engine, model, prompts, **options))
    assert preempt.called


@pytest.mark.parametrize("model_type", KINDS)
def test_a_prompt_is_computed_once_for_its_samples(model_type):
    model, prompts = tiny_variant(model_type), [list(range(3, 30)), list(range(40, 58))]
    engine = small_engine(model)
    with counting_tokens(model) as counts:
        engine.generate(prompts, n=5, max_new_tokens=2, eos_token_id=[])
    assert sum(counts) == 26 + 17 + 10 * 2


@pytest.mark.parametrize("model_type", KINDS[:3])
def test_common_prefixes_are_computed_once(model_type):
    model, system, task = tiny_variant(model_type), list(range(3, 19)), list(range(30, 38))
    prompts = [[*system, *task * (n % 2), 50 + n, 9] for n in range(10)]
    engine = small_engine(model)
    with counting_tokens(model) as counts:
        completions = engine.generate(prompts, max_new_tokens=1)
    assert sum(counts) == len(system) + len(task) + 10 * 2
    assert_logprobs(model, prompts, completions)


def test_sliding_layers_hold_only_their_window():
    model, prompts = tiny_variant("gemma2"), [list(range(3, 90)), [5]]
    engine = small_engine(model, max_length=400)
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=100, eos_token_id=[]))
    sliding, full = (len(cache.keys) * 4 for cache in engine._caches.layers)
    assert sliding < 60
    assert full > 280
    model = tiny_variant("mistral")  # All its layers slide, so two pages serve any length.
    assert_stock(small_engine(model, num_pages=2, max_length=400), model, prompts)


@pytest.mark.parametrize("path", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5_text"])
@pytest.mark.quick_cases("*-torch")
def test_the_caches_of_a_gpu(path, model_type, like_cuda, recordings):
    model, prompts = tiny_variant(model_type), [[3, 4, 5, 6, 7, 8], [9]]
    engine = small_engine(model, backend=path, compile=True, max_length=16)
    end = stock_tokens(model, prompts[1], 2)[-1]
    completions = assert_stock(engine, model, prompts, max_new_tokens=4, n=2, eos_token_id=end)
    assert_logprobs(model, prompts, completions[::2])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.quick_cases("eager-llama")
def test_one_layer_of_each_kind_is_compiled_for_all_shapes(model_type, backend, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **x: compile(f, backend=backend, **x))
    layers = {"num_hidden_layers": 4} if model_type == "llama" else {}
    model, kinds = tiny_variant(model_type, **layers), 1 if model_type == "llama" else 2
    model(torch.tensor([[3]], device=DEVICE), output_hidden_states=True)  # It leaves hooks behind.
    engine = small_engine(model, compile=True, max_batch_size=16, max_batch_tokens=256)
    counters.clear()
    assert_logprobs(model, some_prompts(), assert_stock(engine, model, n=3)[::3])
    assert counters["stats"]["unique_graphs"] == 3 * kinds
    engine.release()
    assert_stock(engine, model, [[5]])
    assert counters["stats"]["unique_graphs"] == 3 * kinds


def test_sampled_log_probabilities_follow_transformers_filters():
    hf, model, prompt = transformers.generation.logits_process, tiny_model(), [5, 6, 7]
    options = {"temperature": 1.3, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.7}
    filters = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(1.7),
            hf.TemperatureLogitsWarper(1.3),
            hf.TopKLogitsWarper(50),  # transformers' default
            hf.TopPLogitsWarper(0.9),
            hf.MinPLogitsWarper(0.02),
        ]
    )
    completions = small_engine(model).generate([prompt], n=5, do_sample=True, **options)
    assert len({tuple(x.tokens) for x in completions}) == 5
    assert_logprobs(model, [prompt] * 5, completions)
    for x in completions:
        ids = torch.tensor([prompt + x.tokens], device=DEVICE)
        logits = model(ids).logits.detach()
        for t, (token, logprob) in enumerate(zip(x.tokens, x.sampled_logprobs, strict=True), 3):
            expected = filters(ids[:, :t], logits[:, t - 1]).log_softmax(1)[0, token].item()
            assert logprob == pytest.approx(expected, abs=1e-4)


def test_samples_are_independent_draws():
    model, count = tiny_model(), 2000
    engine = Engine(model, max_batch_size=512, compile=False)
    completions = engine.generate([[5]], n=count, max_new_tokens=1, do_sample=True, top_k=0, seed=3)
    counts = torch.tensor([x.tokens[0] for x in completions]).bincount(minlength=97)
    expected = count * stock_logprobs(model, [5], [0])[0].exp()
    assert ((counts - expected).square() / expected).sum() < 96 + 5 * (2 * 96) ** 0.5


def test_without_a_seed_torchs_generator_decides():
    engine, runs = small_engine(tiny_model()), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append([x.tokens for x in engine.generate([[5], [5]], do_sample=True)])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]
    state = torch.get_rng_state()
    engine.generate([[5]])
    engine.generate([[5]], do_sample=True, seed=1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"max_length": 9},
        {"max_new_tokens": 3},
        {"repetition_penalty": 2.0},
        {"do_sample": True, "top_k": 1},
    ],
    ids=str,
)
def test_unset_settings_come_from_the_generation_config(config):
    model, ids = tiny_model(), torch.tensor([[5, 6, 7]], device=DEVICE)
    model.generation_config.update(**config, eos_token_id=[2, 500])
    assert small_engine(model).generate([ids[0]])[0].tokens == model.generate(ids)[0, 3:].tolist()


def test_finish_reasons_and_events():
    model, prompts = tiny_model(), some_prompts()
    engine, end = small_engine(model), stock_tokens(model, prompts[0], 3)[-1]
    options = {"max_new_tokens": 5, "eos_token_id": end, "n": 2}
    completions, events = (
        engine.generate(prompts, **options),
        list(engine.stream(prompts, **options)),
    )
    assert {x.finish_reason for x in completions} == {"stop", "length"}
    for index, x in enumerate(completions):
        own = [event for event in events if event.index == index]
        assert (x.finish_reason == "stop", x.text) == (x.tokens[-1] == end, None)
        assert [(e.token, e.logprob) for e in own] == list(zip(x.tokens, x.logprobs, strict=True))
        assert [e.finish_reason for e in own] == [None] * (len(own) - 1) + [x.finish_reason]
        assert x.sampled_logprobs == [0] * len(own)
    assert engine.generate([]) == list(engine.stream([])) == []


def test_an_fp8_cache_stays_near():
    model, prompts = tiny_model(initializer_range=0.05), some_prompts()
    engine = small_engine(model, cache_dtype=FP8)
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=4), tolerance=0.05)
    assert engine._caches.layers[0].keys.dtype == FP8


@pytest.mark.parametrize("compiled", [False, True])
def test_the_pool_follows_free_memory(compiled, recordings, monkeypatch):
    model, sizes = tiny_model(), []
    for free in 10**5, 2 * 10**5:
        monkeypatch.setattr(pools, "free_memory", lambda device, free=free: free)
        engine = small_engine(model, max_batch_size=8, compile=compiled)
        assert_stock(engine, model, n=2, max_new_tokens=12)
        sizes.append(sum(x.nbytes for cache in engine._caches.layers for x in cache.buffers()))
        assert free / 3 <= sizes[-1] <= free / 2
    monkeypatch.setattr(pools, "free_memory", lambda device: 10**4)
    with pytest.raises(ValueError, match="Prompt 1 needs caches of"):
        small_engine(model, compile=compiled).generate([[5], [5] * 40])


@pytest.mark.parametrize("compiled", [False, True])
def test_release_frees_the_caches_at_once(compiled, recordings):
    model = tiny_model()
    engine = small_engine(model, compile=compiled)
    stream = engine.stream([[5]])
    next(stream)
    keys = weakref.ref(engine._caches.layers[0].keys)
    gc.disable()
    try:
        engine.release()
        assert keys() is None
    finally:
        gc.enable()
    assert_stock(engine, model)


class OwnModel(nn.Module):
    vocab_size = 31

    def __init__(self, *layers):
        super().__init__()
        self.embedding, self.head = nn.Embedding(31, 32), nn.Linear(32, 31)
        self.layers, self.dropout = nn.ModuleList(layers), nn.Dropout()

    def mixers(self):
        return self.layers

    def hidden_states(self, tokens, caches, indices):
        x = self.dropout(self.embedding(tokens))
        for layer, cache, index in zip(self.layers, caches, indices, strict=True):
            x = x + 3 * layer(x, cache, index)
        return x

    def logits(self, hidden):
        return self.head(hidden)

    def forward(self, tokens):
        nothing = [None] * len(self.layers)
        logits = self.logits(self.hidden_states(tokens, nothing, nothing))
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


@pytest.mark.parametrize(
    "how", ["eager", "recorded", pytest.param("compiled", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("windows", [[], [None, 3, 6]], ids=["recurrent", "hybrid"])
def test_a_model_of_our_layers(windows, how, request):
    if how == "recorded":
        request.getfixturevalue("recordings")
    layers = (
        GatedDeltaNet(32, 2),
        LinearAttention(32, 2),
        *(Attention(32, 2, window=w) for w in windows),
    )
    model, prompts = OwnModel(*layers).to(DEVICE), [[3, 4, 5] * 7, [6], [7, 8]]
    completions = small_engine(model, compile=how != "eager").generate(prompts, n=2, do_sample=True)
    assert model.dropout.training
    assert {len(x.tokens) for x in completions} == {20}
    assert_logprobs(model.eval(), [x for x in prompts for _ in range(2)], completions)


def test_a_large_batch_takes_requests_in_groups_and_prefills_them_apart():
    prompts = [[3 + n % 90, 3 + n // 90, 5] for n in range(120)]
    engine = Engine(tiny_model(), max_batch_size=80, compile=False)
    with spy(pools.Pages, "reserve") as reserve:
        engine.generate(prompts, max_new_tokens=[2 + n % 40 for n in range(120)], eos_token_id=[])
    prefills = [call.args[2] for call in reserve.call_args_list if 3 in call.args[2]]
    assert [count for counts in prefills for count in counts] == [3] * 120
    assert min(map(len, prefills[:-1])) >= 80 // 16


@pytest.mark.parametrize("count", [pytest.param(100_000, marks=pytest.mark.slow), 1000])
def test_a_soak_keeps_memory_flat_and_records_nothing_new(count, recordings):
    model, used = tiny_model(num_hidden_layers=1), []
    engine = Engine(
        model, max_length=32, num_pages=40, page_size=4, max_batch_size=16, compile=True
    )
    tracemalloc.start()
    try:
        for _ in range(10):
            lengths = torch.randint(1, 12, (count // 20,)).tolist()
            prompts = [torch.randint(3, 6, (length,)) for length in lengths]
            options = {"max_new_tokens": [1 + n % 5 for n in lengths], "top_k": lengths}
            assert len(engine.generate(prompts, n=2, do_sample=True, **options)) == count // 10
            gc.collect()
            on_device = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
            used.append((tracemalloc.get_traced_memory()[0], on_device, len(recordings)))
    finally:
        tracemalloc.stop()
    assert used[-1][0] - used[2][0] < 50_000
    assert {x[1:] for x in used} == {used[0][1:]}
