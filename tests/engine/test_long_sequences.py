"""Past a chunk, or a change of rotary frequencies, each sequence gets what it would alone."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from safeops import CacheIndex, Engine
from safeops.hf import Decoder, make_cache
from tests.engine.stock import assert_logprobs, small_engine
from tests.helpers import BACKENDS, DEVICE, assert_near, tiny_model
from tests.hf.test_make_cache import generate, tensor
from tests.hf.test_reuse import padded
from tests.hf.tiny import FULL, SLIDING, tiny

transformers = pytest.importorskip("transformers")

STEADY = 12
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONGROPE = DYNAMIC | {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
LONGROPE |= {"original_max_position_embeddings": STEADY}
IDS = torch.randint(3, 97, (40,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [IDS[:9], IDS[:17], IDS[20:23], IDS[:22], IDS[:17], IDS[:STEADY]]


def phi3(**settings):
    lengths = {"original_max_position_embeddings": STEADY, "max_position_embeddings": 64}
    return tiny_model("phi3", rope_parameters=dict(LONGROPE), **lengths, **settings)


def by_layer_type():
    rope = {FULL: dict(DYNAMIC), SLIDING: {"rope_type": "default", "rope_theta": 50.0}}
    return tiny("gemma3_text", rope_parameters=rope, max_position_embeddings=STEADY)


MODELS = {
    "dynamic": lambda: tiny_model(rope_parameters=dict(DYNAMIC), max_position_embeddings=STEADY),
    "longrope": lambda: tiny_model(rope_parameters=dict(LONGROPE), max_position_embeddings=48),
    "phi3": phi3,
    "by_layer_type": by_layer_type,
    "llama4": lambda: tiny("llama4_text"),
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def alone(model, prompt, steps=6):
    """Greedy logits. The copy has no frequencies left from another sequence."""
    model, ids, logits = copy.deepcopy(model), list(prompt), []
    if model.config.model_type == "phi3":  # Its generate means this, and before 5.27 fails to.
        for _ in range(steps):
            logits.append(model(tensor([ids])).logits[0, -1])
            ids.append(int(logits[-1].argmax()))
        return torch.stack(logits)
    options = {"max_new_tokens": steps, "return_dict_in_generate": True, "output_logits": True}
    return torch.cat(generate(model, padded([ids]), **options).logits)


@pytest.mark.parametrize("options", [{}, {"num_pages": 9}, {"compile": True}], ids=str)
def test_an_engine(model, options, request, runs_ahead):
    if "compile" in options:
        request.getfixturevalue("recordings")
    engine = small_engine(model, max_batch_tokens=8, **options)
    completions = engine.generate(PROMPTS, max_new_tokens=6, eos_token_id=[])
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logprobs, tokens = alone(model, prompt).log_softmax(1).max(1)
        assert completion.tokens == tokens.tolist()
        assert_near(tensor(completion.logprobs), logprobs)


def test_generate(model):
    """The first prompts leave keys that the later ones must not reuse."""
    cache = make_cache(model, 4, 32)
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    for prompts in [IDS[:5]], [IDS[:17]], [IDS[:22]], [IDS[:9]], PROMPTS[:4]:
        logits = generate(model, padded(prompts), past_key_values=cache, **options).logits
        assert_near(torch.stack(logits, 1), torch.stack([alone(model, x) for x in prompts]))


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.quick_cases("*eager*")
def test_a_decoder_gives_what_the_same_calls_of_the_model_do(model, mode):
    steps = 2 if model.config.model_type == "phi3" else 4  # It must then be fed anew.
    decoder, counter = Decoder(model, 2, 32), CompileCounter()
    step = (
        torch.compile(decoder, fullgraph=True, backend=counter) if mode == "compiled" else decoder
    )
    ids, twins = tensor([IDS[:20], IDS[20:]]), [copy.deepcopy(model) for _ in range(2)]
    positions = tensor([*range(15), *range(10), -1])
    index = CacheIndex(positions, cu_seqlens=tensor([0, 15, 25]))
    logits = step(torch.cat([ids[0, :15], ids[1, :11]])[None], index)
    outputs = [twin(row[None, :n]) for twin, row, n in zip(twins, ids, (15, 10), strict=True)]
    assert_near(logits[:, :25], torch.cat([x.logits for x in outputs], 1))
    for positions in tensor([[15], [10]]) + torch.arange(steps, device=DEVICE)[:, None, None]:
        tokens = ids.gather(1, positions)
        expected = [
            twin(token[None], past_key_values=x.past_key_values).logits
            for twin, token, x in zip(twins, tokens, outputs, strict=True)
        ]
        assert_near(step(tokens, positions), torch.cat(expected))
    assert counter.frame_count == (2 if mode == "compiled" else 0)


def test_phi3_refuses_to_go_on_where_it_needs_the_whole_text():
    model = phi3()
    cache = make_cache(model, 1, 32)
    model(tensor([IDS[:9]]), past_key_values=cache)
    inputs = {"input_ids": tensor([IDS[9:11]]), "attention_mask": tensor([[1] * 11])}
    with pytest.raises(NotImplementedError, match="Pass the whole conversation"):
        generate(model, inputs, past_key_values=cache)
    with pytest.raises(IndexError, match="in one call from position 0"):
        model(tensor([IDS[9:15]]), past_key_values=cache)


def test_phi3_drops_its_keys_when_cropped_back_to_its_first_frequencies():
    model, ids = phi3(), tensor([IDS[:15]])
    cache, expected = make_cache(model, 1, 32), model(ids[:, :10]).logits
    model(ids, past_key_values=cache)
    cache.crop(-6)
    with pytest.raises(IndexError, match="in one call from position 0"):
        model(ids[:, 9:10], past_key_values=cache)
    cache.reset()
    model(ids[:, :9], past_key_values=cache)
    assert_near(model(ids[:, 9:10], past_key_values=cache).logits, expected[:, 9:])


def test_phi3_forgets_wrong_guesses_that_changed_its_frequencies():
    """The prompt's end recurs, so the first step guesses past the change. No guess is right."""
    model, prompt = phi3(), [*IDS[:7], *IDS[:2]]
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    options |= {"past_key_values": make_cache(model, 1, 32), "prompt_lookup_num_tokens": 5}
    outputs = generate(model, padded([prompt]), **options)
    assert outputs.sequences[0, 9] != IDS[2]
    assert_near(outputs.logits[1], model(outputs.sequences[:, :10]).logits[:, -1])


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("layout", ["plain", "ring", "paged"])
@pytest.mark.quick_cases("*eager*", "ring-compiled")
def test_a_decoder_has_phi3_fed_anew_where_its_frequencies_change(layout, mode):
    model = phi3(sliding_window=5 if layout == "ring" else None)
    decoder = Decoder(model, 1, 32, page_size=4 if layout == "paged" else None)
    compiled = torch.compile(decoder, fullgraph=True, backend="eager")
    ids, places = tensor([IDS[:15]]), torch.arange(15, device=DEVICE)
    pages = {}
    if layout == "paged":
        pages = {"page_table": decoder.make_allocator().reserve([0], [15]).page_table}

    def feed(start, end, step=decoder):
        return step(ids[:, start:end], CacheIndex(places[None, start:end], **pages))

    def feed_and_check(start, end):
        assert feed(start, end, compiled if mode == "compiled" else decoder).isnan().all()
        decoder.check()

    feed(0, STEADY)
    explains = mode == "eager" or DEVICE == "cuda"  # On CUDA, `check` does.
    for start, end in (STEADY, STEADY + 1), (STEADY - 1, STEADY + 2):
        with pytest.raises(IndexError, match="from position 0" if explains else "Bad"):
            feed_and_check(start, end)
    assert_near(torch.cat([feed(0, STEADY + 1), feed(STEADY + 1, 15)], 1), model(ids).logits)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.quick_cases("torch")
def test_chunks_can_be_rolled_back(backend):
    model, ids = tiny("llama4_text", num_hidden_layers=2), tensor([IDS[:13]])
    decoder, places = Decoder(model, 1, 16, backend=backend), torch.arange(13, device=DEVICE)
    expected = model(ids).logits
    assert_near(decoder(ids, places), expected)
    assert_near(decoder(ids[:, 3:], places[3:]), expected[:, 3:])


def test_a_cache_within_one_chunk_is_a_plain_one():
    model, ids = tiny("llama4_text"), tensor([IDS[:5]])
    decoder = Decoder(model, 1, 5)
    assert {(x.window, x.keys.shape[3]) for x in decoder.caches} == {(None, 16)}
    assert_near(decoder(ids, torch.arange(5, device=DEVICE)), model(ids).logits)


def test_recorded_page_tables_are_no_wider_than_a_sequence_can_get(recordings):
    model = tiny("llama4_text", max_position_embeddings=10 * 2**20)
    engine = Engine(model, max_batch_size=2, max_batch_tokens=8, num_pages=4, compile=True)
    prompts = [IDS, IDS[:3]]
    assert_logprobs(model, prompts, engine.generate(prompts, max_new_tokens=20, eos_token_id=[]))
    for inputs in engine._recorded[1]._graphs._inputs.values():
        assert all(x.shape[1] == 4 for name, x in inputs.tensors.items() if "table" in name)
