"""`generate` reuses only those of a cache's tokens that its prompt starts with."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops.hf import make_cache
from tests.helpers import HYBRID_TYPES, assert_near, short_id, tiny_model, tiny_variant
from tests.hf.test_make_cache import generate, one_prompt, prompts, tensor

pytest.importorskip("transformers")

WAYS = [{}, {"num_beams": 2}, {"prefill_chunk_size": 3}, {"prompt_lookup_num_tokens": 2}]


def assert_stock(model, inputs, cache, **options):
    """Logits too: a tiny model's tokens can survive a wrong key."""
    options |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = generate(model, inputs, **options)
    result = generate(model, inputs, past_key_values=cache, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_near(torch.stack(result.logits), torch.stack(expected.logits))
    return result.sequences


def padded(rows):
    ids = tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@contextmanager
def counting(model):
    """The number of tokens a row in each call."""
    counts = []
    embed = model.get_input_embeddings()
    with embed.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[1])):
        yield counts


def test_any_series_of_prompts_crops_and_ways_of_generating():
    model = tiny_model()
    row = st.tuples(st.integers(0, 12), st.lists(st.integers(3, 5), min_size=1, max_size=4))
    turn = st.tuples(
        st.lists(row, min_size=1, max_size=2), st.sampled_from(WAYS), st.integers(0, 2)
    )

    @settings(max_examples=40)
    @given(st.lists(turn, min_size=2, max_size=4))
    def check(turns):
        cache, texts = make_cache(model, 4, 32), [[]]
        for rows, way, cropped in turns:
            rows = rows[:1] if "prompt_lookup_num_tokens" in way else rows
            rows = [texts[n % len(texts)][:kept] + new for n, (kept, new) in enumerate(rows)]
            texts = assert_stock(model, padded(rows), cache, **way).tolist()
            texts = [[token for token in text if token > 0] for text in texts]
            cache.crop(-cropped)

    check()


@pytest.mark.parametrize("way", WAYS, ids=short_id)
@pytest.mark.parametrize("length", [2, 9, 14])
def test_an_unrelated_prompt_of_any_length(way, length):
    model = tiny_model()
    cache = make_cache(model, 2, 32)
    assert_stock(model, one_prompt(), cache, **way)
    assert_stock(model, padded([list(range(20, 20 + length))]), cache, **way)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_what_matches_is_not_fed_again(clone):
    model = tiny_model()
    cache = make_cache(model, 1, 32)
    text = assert_stock(model, one_prompt(), cache)[0].tolist()
    for prompt, fed in ([*text, 5, 6], 3), ([*text[:4], 50, *text[5:]], 6), (text[:6], 1):
        with counting(model) as counts:
            generate(model, padded([prompt]), past_key_values=clone(cache), max_new_tokens=2)
        assert counts == [fed, 1]


def test_a_prefix_from_a_direct_call_is_reused():
    model, inputs = tiny_model(), one_prompt()
    cache = make_cache(model, 2, 32)
    model(inputs["input_ids"][:, :5], past_key_values=cache)
    cache.batch_repeat_interleave(2)
    with counting(model) as counts:
        generate(model, inputs, past_key_values=cache, max_new_tokens=2, num_beams=2)
    assert counts == [2, 1]


@pytest.mark.parametrize(
    "name", ["position_ids", "token_type_ids", "inputs_embeds", "attention_mask"]
)
def test_the_same_ids_with_other_keys_dont_match(name):
    model, plain = tiny_model("gpt2"), one_prompt()
    ids, cache = plain["input_ids"], make_cache(model, 1, 32)
    others = {
        "position_ids": tensor([[0, 0, 0, 0, 0, 0, 9]]),
        "token_type_ids": ids + 1,
        "inputs_embeds": model.get_input_embeddings()(ids + 1).detach(),
        "attention_mask": tensor([[0, 0, 1, 1, 1, 1, 1]]),
    }
    plain["position_ids"] = tensor([list(range(7))])
    for inputs in plain, plain | {name: others[name]}, plain:
        assert_stock(model, inputs, cache)


def test_a_longer_mask_says_that_the_ids_follow():
    model = tiny_model()
    cache = make_cache(model, 2, 32)
    text = assert_stock(model, one_prompt(), cache)
    rest = {"input_ids": text[:, -1:], "attention_mask": torch.ones_like(text)}
    with pytest.raises(ValueError, match="those and the 9 in the cache"):
        generate(model, rest | {"input_ids": text[:, -3:]}, past_key_values=cache)
    expected = generate(model, padded(text.tolist()))
    assert torch.equal(generate(model, rest, past_key_values=cache), expected[:, 9:])

    cache.reset()
    model(torch.cat([text[:, :-1], text[:, 1:]]), past_key_values=cache)
    with pytest.raises(ValueError, match="as after a beam search"):
        generate(model, rest, past_key_values=cache, num_beams=2)


def test_chunks_of_ids_that_follow_are_right_or_refused():
    model, inputs = tiny_model(), one_prompt()
    cache, ids = make_cache(model, 1, 32), inputs["input_ids"]
    model(ids[:, :3], past_key_values=cache)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    options |= {"past_key_values": cache, "prefill_chunk_size": 2}
    try:
        logits = generate(model, inputs | {"input_ids": ids[:, 3:]}, **options).logits[0]
    except NotImplementedError:  # on transformers 5.17
        assert cache.get_seq_length() == 3
    else:
        assert_near(logits, model(ids).logits[:, -1])


@pytest.mark.parametrize(
    ("inputs", "error"),
    [
        (padded([[7] * 33]), IndexError),
        (padded([[7], [8], [9]]), ValueError),
        ({"input_ids": tensor([[7, 8]]), "attention_mask": tensor([[1, 0]])}, NotImplementedError),
    ],
)
def test_a_refused_prompt_costs_the_cache_nothing(inputs, error):
    model = tiny_model()
    cache = make_cache(model, 2, 32)
    assert_stock(model, prompts(), cache)
    with pytest.raises(error):
        generate(model, inputs, past_key_values=cache)
    assert cache.get_seq_length() == 9


def test_a_custom_loop_cant_go_on_unchecked():
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        count = input_ids.shape[1] - cache.get_seq_length()
        return model(**model.prepare_inputs_for_generation(input_ids, count, **inputs)).logits

    model, inputs = tiny_model(), one_prompt()
    cache = make_cache(model, 1, 32)
    model(tensor([[20, 21]]), past_key_values=cache)
    with pytest.raises(NotImplementedError, match="without comparing them"):
        generate(model, inputs, past_key_values=cache, custom_generate=loop)
    cache.reset()
    logits = generate(model, inputs, past_key_values=cache, custom_generate=loop)
    assert_near(logits, model(**inputs).logits[:, -1:])


def next_turn(text, mask, rows):
    turn = padded(rows)
    mask = torch.nn.functional.pad(mask, (0, text.shape[1] - mask.shape[1]), value=1)
    ids = torch.cat([text, turn["input_ids"]], 1)
    return {"input_ids": ids, "attention_mask": torch.cat([mask, turn["attention_mask"]], 1)}


@pytest.mark.usefixtures("without_fla")
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("way", ["reused", "afresh", "chunked", "embedded"])
def test_later_turns_may_be_padded(model_type, way):
    """Each row gets what it gets alone. Stock windows and states would count the padding."""
    model, inputs = tiny_variant(model_type), padded([[9, 8], [3, 4, 5, 6]])
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    cache, options["prefill_chunk_size"] = make_cache(model, 2, 32), 2 if way == "chunked" else None
    text = generate(model, inputs, past_key_values=cache, max_new_tokens=2)
    for rows in [[7], [5, 6, 7, 8]], [[4, 5, 6], [9]]:
        given = inputs = next_turn(text, inputs["attention_mask"], rows)
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        if way == "embedded":
            given = inputs | {"inputs_embeds": model.get_input_embeddings()(ids).detach()}
        if way in ("afresh", "chunked"):
            cache.reset()
        with counting(model) as counts:
            result = generate(model, given, past_key_values=cache, **options)
        assert way != "reused" or counts[0] == 1 + max(map(len, rows))
        text = result.sequences
        for row in range(2):
            alone = model(torch.cat([ids[row, mask[row] > 0], text[row, -3:-1]])[None]).logits
            assert_near(torch.stack(result.logits, 1)[row], alone[0, -3:])


@pytest.mark.usefixtures("without_fla")
@pytest.mark.parametrize("model_type", HYBRID_TYPES)
@pytest.mark.quick_cases("qwen3_5_text")
def test_a_hybrid_goes_on_or_starts_afresh(model_type):
    model = tiny_model(model_type)
    cache = make_cache(model, 4, 32)
    assert_stock(model, prompts(), cache, num_beams=2)
    text = assert_stock(model, one_prompt(), cache)[0].tolist()
    for prompt, fed in ([*text, 5, 6], 3), ([*text[:6], 50], 7), (text[:9], 9):
        with counting(model) as counts:
            assert_stock(model, padded([prompt]), copy.deepcopy(cache))
        assert counts[3] == fed  # after the stock run's three

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(model, padded([[*text, 5]]), past_key_values=cache)
    assert_stock(model, padded([[*text, 5]]), cache)
    with pytest.raises(NotImplementedError, match="can't be cropped"):
        cache.crop(-1)
    with pytest.raises(ValueError, match=r"cropped|stateful"):
        generate(model, one_prompt(), past_key_values=cache, prompt_lookup_num_tokens=2)
