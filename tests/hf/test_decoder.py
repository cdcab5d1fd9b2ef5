import copy
import functools
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from safeops import CacheIndex, PageAllocator
from safeops.hf import Decoder, experts, make_cache
from tests.cache.mirror import FP8, contents
from tests.helpers import BACKENDS, DEVICE, MODEL_TYPES, assert_near, tiny_model, tiny_variant
from tests.hf.tiny import WINDOW, tiny

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _no_grad(without_fla):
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
    model = tiny_variant(model_type)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("paged", [False, True], ids=["unpaged", "paged"])
@pytest.mark.quick_cases("unpaged-llama", "paged-qwen3_5_text")
def test_each_model_type_packed_and_compiled(model_type, paged):
    """Prefills sit beside decodes, an idle sequence and spare tokens."""
    model = tiny_variant(model_type)
    decoder = Decoder(model, 4, 16, page_size=4 if paged else None)
    pages = PageAllocator(16, 4, 16, max_sequences=4, device=DEVICE)
    step = torch.compile(decoder, fullgraph=True, backend="aot_eager")
    sequences = torch.randint(97, (3, 12), device=DEVICE)
    expected = model(sequences).logits
    for ids, counts in [([0, 1], [7, 2]), ([1, 0, 2], [1, 0, 9]), ([2, 0, 1], [1, 1, 1])]:
        index = pages.reserve(ids, counts, batch_size=4, length=11, packed=True)
        fed = tensor(ids).repeat_interleave(tensor(counts)), index.positions[0, : sum(counts)]
        tokens = torch.nn.functional.pad(sequences[fed], (0, 11 - sum(counts)), value=-100)[None]
        twin = copy.deepcopy(decoder)  # a state can't be fed the same tokens twice
        logits = step(tokens, index)
        assert_near(logits[0, : sum(counts)], expected[fed])
        assert not logits[0, sum(counts) :].any()
        last = torch.zeros_like(expected[0, :4, None])
        for n, id in enumerate(ids):
            last[n] = expected[id, pages.length(id) - 1] * (counts[n] > 0)
        assert_near(twin(tokens, index, last_only=True), last)
    index = pages.reserve([2, 0], [2, 1])
    logits = decoder(sequences[tensor([[2], [0]]), index.positions], index, last_only=True)
    assert_near(logits[:, 0], expected[[2, 0], [11, 8]])


@pytest.mark.parametrize("change", ["bias", "hook", "wrapper"])
def test_padding_has_zero_logits_whatever_the_head_does(change):
    model = tiny_model()
    head = model.lm_head
    if change == "bias":
        head.bias = torch.nn.Parameter(torch.ones(97, device=DEVICE))
    elif change == "hook":
        head.register_forward_hook(lambda module, args, logits: logits + 1)
    else:
        head.forward = lambda x: x @ head.weight.T + 1
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


def test_the_last_of_one_token_is_that_token_or_padding():
    model, tokens = tiny_model(), tensor([[5], [-100]])
    logits = Decoder(model, 2, 16)(tokens, tensor([[0], [-1]]), last_only=True)
    assert_near(logits[:1], model(tokens[:1]).logits)
    assert not logits[1].any()


def test_positions_past_the_last_offset_are_padding():
    model, tokens = tiny_model(), tensor([[5, 6, -100, -100]])
    index = CacheIndex(tensor([0, 1, -1, 7]), cu_seqlens=tensor([0, 0, 3]))
    logits = Decoder(model, 2, 16)(tokens, index, last_only=True)
    assert_near(logits[1], model(tokens[:, :2]).logits[:, 1])
    assert not logits[0].any()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.quick_cases("gpt2", "gemma3_text", "qwen3_5_text")
def test_embeddings_in_and_hidden_states_out(model_type):
    model, positions = tiny_variant(model_type), tensor([[0, 1, 2, -1]])
    embeds = torch.randn(1, 4, 64, device=DEVICE).masked_fill(positions[..., None] < 0, torch.nan)
    step = torch.compile(Decoder(model, 1, 8), fullgraph=True, backend="eager")
    options = {"inputs_embeds": embeds, "output_hidden_states": True}
    logits, states = step(None, positions, last_only=True, **options)
    expected = model(inputs_embeds=embeds[:, :3], output_hidden_states=True)
    assert_near(logits, expected.logits[:, 2:])
    for ours, theirs in zip(states, expected.hidden_states, strict=True):
        assert_near(ours[:, :3], theirs)
        assert not ours[:, 3].any()


@pytest.mark.parametrize("model_type", ["gemma3n_text", "hy_v4"])
def test_hidden_states_of_several_streams(model_type):
    model, ids = tiny(model_type), tensor([[5, 6, 7]])
    _, states = Decoder(model, 1, 8)(ids, tensor([0, 1, -1]), output_hidden_states=True)
    expected = model(ids, output_hidden_states=True).hidden_states[1]
    time = 2 if model_type == "gemma3n_text" else 1
    assert_near(states[1].narrow(time, 0, 2), expected.narrow(time, 0, 2))
    assert not states[1].select(time, 2).any()


def test_a_mask_that_no_layer_uses_may_be_of_any_kind():
    model = tiny("qwen2_moe", use_sliding_window=False, layer_types=None)
    assert model.config.sliding_window == 0
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


def test_a_cache_has_the_dtype_of_its_layer_and_not_of_the_embedding():
    pytest.importorskip("transformers.models.ergo")
    model = tiny("ergo", dtype=torch.bfloat16)
    assert model.get_input_embeddings().weight.dtype == torch.float32
    decoder = Decoder(model, 1, 8)
    assert decoder(tensor([[5]]), tensor([0])).isfinite().all()
    assert decoder.caches[0].keys.dtype == torch.bfloat16


def test_forks_go_their_own_ways():
    model = tiny_model()
    decoder = Decoder(model, 2, 16, num_pages=4, page_size=4)
    pages = decoder.make_allocator()
    sequences = tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 9, 11]])
    decoder(sequences[:1, :5], pages.reserve(["a"], 5))
    pages.fork("a", "b", decoder.caches)
    logits = decoder(sequences[:, 5:], pages.reserve(["a", "b"], 1))
    assert_near(logits, model(sequences).logits[:, 5:])
    assert pages.free_pages == 1


def test_an_fp8_cache_stays_near_and_survives_a_cast():
    model = tiny_model(initializer_range=0.05)
    tokens = torch.randint(97, (1, 12), device=DEVICE)
    decoder, expected = Decoder(model, 1, 16, cache_dtype=FP8), model(tokens).logits
    error = decoder.bfloat16()(tokens, torch.arange(12, device=DEVICE)) - expected
    assert decoder.caches[0].keys.dtype == FP8
    assert error.norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("page_size", [None, 4])
def test_a_position_without_an_embedding_is_a_bad_index(page_size):
    decoder = Decoder(
        tiny_model("gpt2", n_positions=8), 1, 8, num_pages=page_size, page_size=page_size
    )
    index = CacheIndex(tensor([8]), tensor([0]), page_table=tensor([[0, 1, 2]]))
    with pytest.raises(IndexError, match="positions below"):
        decoder(tensor([[5]]), index), decoder.check()


@pytest.mark.parametrize("rope_type", ["dynamic", "longrope"])
@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.quick_cases("eager-*")
def test_changing_frequencies_are_served_until_they_change(rope_type, mode):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    if rope_type == "longrope":
        rope |= {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
        lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
        model = tiny_model("phi3", rope_parameters=rope, **lengths)
    else:
        model = tiny_model(rope_parameters=rope, max_position_embeddings=16)
    long = torch.randint(97, (1, 40), device=DEVICE)
    before = model(long).logits  # which leaves the long frequencies in place
    decoder = Decoder(model, 3, 16)
    if mode == "compiled":
        decoder = torch.compile(decoder, fullgraph=True, backend="aot_eager")
    assert_decodes_like_stock(model, decoder)
    assert torch.equal(model(long).logits, before)
    decoder(tensor([[5, 6]]), tensor([0, 1]))
    assert_near(decoder(tensor([[7]]), tensor([2])), model(tensor([[5, 6, 7]])).logits[:, 2:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.quick_cases("torch")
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


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_weights_are_shared_and_caches_are_not_saved(model_type):
    model = tiny_model(model_type)
    decoder = Decoder(model, 3, 16)
    assert list(decoder.state_dict()) == list(model.state_dict())
    model.load_state_dict(tiny_model(model_type).state_dict())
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


@pytest.mark.parametrize("make", [Decoder, make_cache])
@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        ("bloom", {}, "ALiBi"),
        ("llama", {"sliding_window": 15}, "sliding window of 15"),
        ("llama", {"attention_chunk_size": 15}, "attention chunk size of 15"),
        ("gemma", {"use_bidirectional_attention": True}, "not causal"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gpt2", {"n_positions": 15}, "no position embeddings past 15"),
    ],
)
def test_models_that_would_be_wrong_are_refused(make, model_type, overrides, reason):
    with pytest.raises(NotImplementedError, match=reason):
        make(tiny_model(model_type, **overrides), 1, 16)


def test_an_ignored_window_that_never_bites_is_served():
    model = tiny_model(sliding_window=8)
    assert_decodes_like_stock(model, Decoder(model, 3, 8))


def test_a_layer_that_bypasses_us_is_refused():
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.forward = functools.partial(attention.forward)  # the original's, as in offloading
    with pytest.raises(NotImplementedError, match=r"LlamaAttention .* has a forward of its own"):
        Decoder(model, 1, 16)(tensor([[5]]), tensor([0]))


def test_a_model_with_a_layer_taken_out_is_served():
    model = tiny_model(num_hidden_layers=3, use_cache=False)
    model.model.layers.pop(0)
    assert_decodes_like_stock(model, Decoder(model, 3, 16))


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_keys_and_values_have_no_cache(model_type):
    model = tiny(model_type)
    decoder = Decoder(model, 3, 16)
    assert [cache.window for cache in decoder.caches] == [WINDOW, None] * 2
    assert model.config.num_hidden_layers == 6
    assert_decodes_like_stock(model, decoder)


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
        (lambda model: setattr(model, "forward", lambda: None), "its own forward"),
        (lambda model: model.register_forward_hook(print), "forward hooks"),
        (lambda model: model.register_forward_pre_hook(print), "forward hooks"),
        (lambda model: setattr(model.model.layers[1], "forward", print), "its own forward"),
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
    with pytest.raises(ValueError, match="but not both"):
        Decoder(model, 1, 16)(tensor([[5]]), tensor([0]), inputs_embeds=tensor([[[0.0] * 64]]))
    with pytest.raises(ValueError, match=r"inputs_embeds must be \[batch, time, 64\]"):
        Decoder(model, 1, 16)(None, tensor([0]), inputs_embeds=tensor([[[0.0]]]))
    with pytest.raises(ValueError, match="cache_dtype must be"):
        Decoder(model, 1, 16, cache_dtype=torch.float16)
    with pytest.raises(ValueError, match="no pages"):
        Decoder(model, 1, 16).make_allocator()
    with pytest.raises(ValueError, match="needs an index with a page_table"):
        Decoder(model, 1, 16, num_pages=4)(tensor([[5]]), tensor([0]))


@pytest.mark.quick_cases("sliced", "masked")
def test_a_refused_call_changes_no_layer(path):
    """The first layer is a state, which would accept what the second, a full KVCache, refuses."""
    model, ids = tiny_model("qwen3_5_text", device=path["device"]), torch.randint(97, (2, 9))
    decoder, ids = Decoder(model, 2, 8, backend=path["backend"]), ids.to(path["device"])
    expected = model(ids).logits
    decoder(ids[:, :8], ids.new_tensor([[*range(8)], [0, 1, 2, 3, -1, -1, -1, -1]]))
    before, results = [contents(cache) for cache in decoder.caches], []
    with pytest.raises(IndexError, match="sequence 0 needed positions below max_length=8"):
        results.append(decoder(ids[:, 4:5], ids.new_tensor([[8], [4]]))), decoder.check()
    for cache, held in zip(decoder.caches, before, strict=True):
        assert all(torch.equal(a[0], b[0]) for a, b in zip(contents(cache), held, strict=True))
    if results:  # as on a GPU, where the other sequence is served
        assert results[0][0].isnan().all()
    else:
        results.append(decoder(ids[:, 4:5], ids.new_tensor([[-1], [4]])))
    assert_near(results[0][1, 0], expected[1, 4])


def test_threads_take_turns():
    model, ids = tiny_model(), torch.randint(97, (4, 1, 5), device=DEVICE)
    expected, decoder = model(ids[:, 0]).logits, Decoder(model, 4, 8)
    model.model.layers[0].register_forward_hook(lambda *_: time.sleep(0.01))

    @torch.no_grad()
    def feed(row):
        return decoder(ids[row], CacheIndex(tensor([[0, 1, 2, 3, 4]]), tensor([row])))

    with ThreadPoolExecutor(4) as pool:
        assert_near(torch.cat(list(pool.map(feed, range(4)))), expected)


def test_a_decoder_runs_the_head_that_it_holds():
    model = tiny_model()
    decoder = copy.deepcopy(Decoder(model, 3, 16))
    decoder.lm_head = model.lm_head = torch.nn.Linear(model.config.hidden_size, 97, device=DEVICE)
    assert_decodes_like_stock(model, decoder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_run_on_the_backend_of_the_caches(backend, monkeypatch):
    decoder, used = Decoder(tiny("mixtral", num_hidden_layers=1), 1, 8, backend=backend), set()
    project = experts.project_groups
    monkeypatch.setattr(experts, "project_groups", lambda *x: used.add(x[-1]) or project(*x))
    decoder(tensor([[5]]), tensor([0]))
    assert used == {backend}
