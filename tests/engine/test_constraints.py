"""The engine generates only what each prompt's machine allows."""

import copy
import json
import re
from functools import cache

import pytest
import torch

from safeops import Engine, TokenFSM
from safeops.engine.scheduler import Scheduler
from tests.engine.stock import assert_logprobs, small_engine, stock_tokens
from tests.fsm.vocabularies import small_tokenizer
from tests.helpers import DEVICE, spy, tiny_variant

transformers = pytest.importorskip("transformers")
pytest.importorskip("outlines_core")

PATTERNS = [r"\d{3}-[a-f]{9,12}", "(你好|yes|no)!", None, "[a-z]{14}"]
PROMPTS = [[5, 6], [7], [8, 9, 10], [5, 6]]


def model_for(tokenizer, model_type="llama"):
    """Its vocabulary is larger than the tokenizer's, and its end token is another."""
    model = tiny_variant(model_type, vocab_size=len(tokenizer) + 7)
    model.generation_config.eos_token_id = 1
    return model


@cache
def machine(pattern, kind="bytes"):
    return pattern and TokenFSM.from_regex(pattern, small_tokenizer(kind), eos_token_id=2)


def stock_constrained(model, prompt, pattern, **options):
    if pattern is not None:
        fsm = TokenFSM.from_regex(pattern, small_tokenizer(), eos_token_id=1)

        def allowed(_, ids):
            states = [fsm.start, *fsm(ids[len(prompt) :].cpu()).tolist()]
            return fsm.allowed(states[-1]).nonzero()[:, 0].tolist()

        options["prefix_allowed_tokens_fn"] = allowed
    return stock_tokens(model, prompt, 20, **options)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("recorded", [False, True], ids=["eager", "recorded"])
@pytest.mark.quick_cases("*-llama")
def test_greedy_tokens_are_generates_despite_preemption(model_type, recorded, recordings):
    model = model_for(tokenizer := small_tokenizer(), model_type)
    engine = small_engine(model, tokenizer, num_pages=7, max_batch_size=4, compile=recorded)
    options = {"constraint": list(map(machine, PATTERNS)), "repetition_penalty": 1.5}
    with spy(Scheduler, "_make_room") as preempt:
        completions = engine.generate(PROMPTS, max_new_tokens=20, **options)
    assert preempt.called
    pairs = zip(PROMPTS, PATTERNS, strict=True)
    expected = [stock_constrained(model, *x, repetition_penalty=1.5) for x in pairs]
    assert [x.tokens for x in completions] == expected
    assert_logprobs(model, PROMPTS, completions)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_samples_match_and_new_machines_record_nothing(kind, recordings):
    model = model_for(tokenizer := small_tokenizer(kind))
    engine, counts = small_engine(model, tokenizer, compile=True), []
    for pattern in (PATTERNS[0], PATTERNS[1], " a b?", "x{0,300}y"):
        options = {"do_sample": True, "top_k": 5, "constraint": machine(pattern, kind)}
        completions = engine.generate(PROMPTS, n=2, max_new_tokens=40, **options)
        assert all(x.finish_reason == "stop" and re.fullmatch(pattern, x.text) for x in completions)
        counts.append(len(recordings))
    assert len(set(counts)) == 1


def test_one_machine_beside_free_prompts():
    model = model_for(tokenizer := small_tokenizer())
    patterns = [None, PATTERNS[0], None, PATTERNS[0]]
    options = {"max_new_tokens": 20, "constraint": list(map(machine, patterns))}
    completions = small_engine(model, tokenizer).generate(PROMPTS, **options)
    expected = [stock_constrained(model, *x) for x in zip(PROMPTS, patterns, strict=True)]
    assert [x.tokens for x in completions] == expected


def test_more_machines_than_the_buffers_hold(recordings):
    model = model_for(tokenizer := small_tokenizer())
    engine, ids = small_engine(model, tokenizer, compile=True), range(40, 80)
    only = [TokenFSM([[0, 0], [0, 1]], [0] * id + [1], start=1, dead=0) for id in ids]
    for count in (1, 2, 40, 3):
        completions = engine.generate([[5]] * count, max_new_tokens=2, constraint=only[-count:])
        assert [x.tokens for x in completions] == [[id, id] for id in ids[-count:]]


def test_sampled_logprobs_are_among_the_allowed_tokens():
    model = model_for(tokenizer := small_tokenizer())
    options = {"do_sample": True, "temperature": 5.0, "top_k": 0, "constraint": machine("[xy]")}
    completions = small_engine(model, tokenizer).generate([[5]], n=20, **options)
    chances = {x.text: torch.tensor(x.sampled_logprobs).exp() for x in completions}
    torch.testing.assert_close(chances["x"] + chances["y"], torch.tensor([1.0, 2.0]))


def test_a_machine_that_allows_nothing():
    engine = small_engine(tiny_variant("llama"))
    with pytest.raises(RuntimeError, match=r"prompt 0 .* constraint allows no token"):
        engine.generate([[5]], constraint=TokenFSM([[0], [0]], [0], start=1, dead=0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"constraint": [None, "a+"]}, TypeError, "prompt 1 must be a TokenFSM, got str"),
        ({"constraint": [None]}, ValueError, "one value or 2"),
        ({"constraint": TokenFSM([[0]], [0])}, ValueError, "no dead state"),
        ({"stop": "x"}, ValueError, "can't go with stop strings"),
        ({"eos_token_id": []}, ValueError, "needs an end token"),
        ({"eos_token_id": 70}, ValueError, "reads the end token 70 as text"),
    ],
)
def test_refusals(change, error, message):
    engine = small_engine(model_for(tokenizer := small_tokenizer()), tokenizer)
    with pytest.raises(error, match=message):
        engine.generate([[5], [6]], **{"constraint": machine(".+")} | change)


def test_a_machine_for_a_larger_vocabulary_is_refused():
    with pytest.raises(ValueError, match="allows ids beyond the model's"):
        small_engine(tiny_variant("llama")).generate([[5]], constraint=machine(".+"))


def test_a_machine_for_another_tokenizer_is_refused():
    model = model_for(small_tokenizer("pieces"))
    with pytest.raises(ValueError, match="built for another tokenizer"):
        small_engine(model, small_tokenizer("pieces")).generate([[5]], constraint=machine("[a ]+"))
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.add_tokens(["<new>"])
    assert small_engine(model, tokenizer).generate([[5]], constraint=machine("a"))[0].text == "a"


def test_an_end_token_that_is_not_special_is_no_part_of_the_text():
    engine = small_engine(model_for(tokenizer := small_tokenizer()), tokenizer)
    options = {"constraint": machine("你好"), "eos_token_id": tokenizer.encode("!")}
    assert engine.generate([[5]], **options)[0].text == "你好"
    assert "".join(x.text for x in engine.stream([[5]], **options)) == "你好"


@pytest.mark.download
@pytest.mark.thorough
def test_smollm2_writes_valid_json():
    jsonschema, name = pytest.importorskip("jsonschema"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    properties = {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "born": {"type": "string", "format": "date"},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": ["name", "age", "born"]}
    completions = Engine(model, tokenizer, compile=False).generate(
        [[{"role": "user", "content": "Invent a person, as JSON."}]],
        n=12,
        do_sample=True,
        max_new_tokens=100,
        constraint=TokenFSM.from_json_schema(schema, tokenizer),
    )
    for completion in completions:
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), schema)
