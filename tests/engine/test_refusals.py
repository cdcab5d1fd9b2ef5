"""Bad input is refused before any work, and no failure costs the engine anything."""

import threading

import numpy as np
import pytest
import torch

from safeops import Engine
from safeops.engine import progress
from tests.engine.stock import assert_stock, counting_tokens, small_engine, some_prompts
from tests.engine.test_engine import OwnModel
from tests.helpers import tiny_model

pytest.importorskip("transformers")


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[5], []], {}, ValueError, "Prompt 1 is empty"),
        ([[5], ""], {}, ValueError, "Prompt 1 is empty"),
        ([[5], [97]], {}, ValueError, "Prompt 1 has the id 97, but the model's are 0 to 96"),
        ([[5], [3, -100]], {}, ValueError, "Prompt 1 has the id -100"),
        ([[5], [2**70]], {}, ValueError, "Prompt 1 has the id"),
        ([[5], [5.0]], {}, TypeError, "Prompt 1 must hold int ids, got float"),
        ([[5], [True]], {}, TypeError, "Prompt 1 must hold int ids, got bool"),
        ([torch.ones(1, 3).long()], {}, TypeError, "Prompt 0 must hold int ids, got list"),
        ([[5], "text"], {}, ValueError, r"Prompt 1 is text, which needs Engine\(model, tokenizer"),
        ([5, 6], {}, TypeError, "Prompt 0 must be .* in a list of its own"),
        ("text", {}, TypeError, "prompts must be a list"),
        (torch.ones(2, 3).long(), {}, TypeError, "without the padding"),
        ([[5], [5] * 64], {}, ValueError, "Prompt 1 has 64 tokens .* max_length is 64"),
        ([[5], [5] * 60], {"max_new_tokens": 5}, ValueError, "Prompt 1 has 60 tokens"),
        ([[5], [5] * 30], {"max_new_tokens": 4}, ValueError, "Prompt 1 .* need 9 pages of 4"),
        ([[5], [5]], {"max_new_tokens": [1, 0]}, ValueError, "max_new_tokens for prompt 1"),
        ([[5], [5]], {"temperature": [1, -1]}, ValueError, "temperature for prompt 1 must be"),
        ([[5]], {"temperature": float("nan")}, ValueError, "temperature for prompt 0 must be"),
        ([[5]], {"temperature": "1"}, TypeError, "temperature for prompt 0 must be a float"),
        ([[5]], {"top_p": 1.1}, ValueError, "top_p for prompt 0 must be from 0 to 1"),
        ([[5]], {"min_p": -0.1}, ValueError, "min_p for prompt 0"),
        ([[5]], {"top_k": 0.5}, TypeError, "top_k for prompt 0 must be an int"),
        ([[5]], {"repetition_penalty": 0}, ValueError, "repetition_penalty for prompt 0"),
        ([[5]], {"do_sample": "no"}, TypeError, "do_sample for prompt 0 must be a bool"),
        ([[5]], {"seed": [1, 2]}, ValueError, "seed must be one value or 1 like prompts, got 2"),
        ([[5]], {"seed": 1.5}, TypeError, "seed for prompt 0"),
        ([[5]], {"n": 0}, ValueError, "n must be at least 1"),
        ([[5]], {"eos_token_id": [97]}, ValueError, "eos_token_id must be at most 96"),
        ([[5]], {"stop": "."}, ValueError, "Stop strings need"),
        ([[5]], {"stop": [["."]]}, TypeError, "stop must be a string or a list of strings"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(method, prompts, options, error, message):
    model = tiny_model()
    engine = small_engine(model, num_pages=8)
    stream = engine.stream([[5]], max_new_tokens=2, eos_token_id=[])
    with counting_tokens(model) as counts, pytest.raises(error, match=message):
        getattr(engine, method)(prompts, **options)
    assert counts == []
    assert len(list(stream)) == 2


def test_the_limits_themselves_are_served():
    model = tiny_model()
    assert_stock(small_engine(model, num_pages=8), model, [[5] * 29], max_new_tokens=4, n=4)
    prompts, options = [np.full(62, 5, np.int32)], {"eos_token_id": [], "seed": np.int64(1)}
    assert len(small_engine(model).generate(prompts, **options)[0].tokens) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 2),
        ("min_new_tokens", 1),
        ("suppress_tokens", [5]),
        ("forced_eos_token_id", 0),
        ("typical_p", 0.5),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(name, value):
    model = tiny_model()
    setattr(model.generation_config, name, value)
    with pytest.raises(NotImplementedError, match=f"has {name}="):
        small_engine(model).generate([[5]], do_sample=True)


def test_a_temperature_without_do_sample_is_greedy_as_in_transformers_and_warns():
    engine = small_engine(tiny_model())
    with pytest.warns(UserWarning, match="Pass do_sample=True") as caught:
        assert engine.generate([[5]], temperature=5.0) == engine.generate([[5]])
    assert caught[0].filename == __file__


def test_bad_engines():
    model = tiny_model()
    for options, error, message in [
        ({"model": "gpt2"}, TypeError, "must be a torch module"),
        ({"model": torch.nn.Linear(2, 2)}, TypeError, "Linear lacks vocab_size, mixers"),
        ({"model": tiny_model("bloom")}, NotImplementedError, "Engine can't serve Bloom"),
        ({"model": tiny_model("gpt2", n_positions=8), "max_length": 9}, NotImplementedError, "8"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must be"),
        ({"max_batch_size": 0}, ValueError, "max_batch_size must be at least 1"),
        ({"max_batch_tokens": 8}, ValueError, "max_batch_tokens must be at least 64"),
        ({"cache_dtype": "fp8"}, TypeError, "cache_dtype must be"),
        ({"compile": "yes"}, TypeError, "compile must be a bool"),
    ]:
        with pytest.raises(error, match=message):
            Engine(**{"model": model} | options)
    with pytest.raises(TypeError, match=r"mixers must be safeops\.nn layers"):
        Engine(OwnModel(torch.nn.Linear(2, 2))).generate([[5]])


def test_max_length_defaults_to_what_is_served():
    assert Engine(tiny_model(sliding_window=16)).max_length == 16  # which its masks ignore
    assert Engine(tiny_model(max_position_embeddings=99)).max_length == 99


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("step", [0, 3])
def test_the_engine_survives_a_step_that_fails_between_layers(model_type, error, step):
    model, steps = tiny_model(model_type).train(), iter(range(99))
    engine = small_engine(model, num_pages=7)

    def fail(*_):
        if next(steps) == step:
            raise error

    with model.model.layers[0].register_forward_hook(fail), pytest.raises(error):
        engine.generate(some_prompts(), n=2, max_new_tokens=6)
    assert all(module.training for module in model.modules())
    assert_stock(engine, model)  # whose longest prompt needs every page


def test_a_later_call_ends_an_abandoned_stream(runs_ahead):
    model = tiny_model().train()
    engine = small_engine(model, num_pages=7)
    stream = engine.stream(some_prompts(), max_new_tokens=6)
    next(stream)
    assert torch.is_grad_enabled()
    assert all(module.training for module in model.modules())
    assert_stock(engine, model)
    with pytest.raises(RuntimeError, match="ended by a later call"):
        list(stream)


def test_a_stream_notices_that_the_weights_have_moved():
    model = tiny_model()
    stream = small_engine(model).stream([[5]])
    next(stream)
    model.double()
    with pytest.raises(RuntimeError, match="moved, cast or sharded"):
        next(stream)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.5}], ids=str)
def test_nan_logits_name_their_prompt_and_leave_nothing_behind(options):
    model = tiny_model()
    engine = small_engine(model)
    model.get_input_embeddings().weight.data[96] = torch.nan
    with pytest.raises(RuntimeError, match="logits for prompt 1 hold NaN"):
        engine.generate([[5], [96] * 40], **options)
    model.get_input_embeddings().weight.data[96] = 0
    assert_stock(engine, model)


def test_threads_take_turns():
    engine, results = small_engine(tiny_model()), []
    run = lambda: results.append(engine.generate(some_prompts()))  # noqa: E731
    threads = [threading.Thread(target=run) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [engine.generate(some_prompts())] * 3


@pytest.mark.parametrize(
    ("terminal", "delay", "wanted"),
    [(True, 0, True), (False, 0, True), (True, 999, True), (True, 0, False)],
)
def test_only_a_long_call_in_a_terminal_shows_progress(
    terminal, delay, wanted, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    small_engine(tiny_model()).generate([[5], [6]], progress=wanted)
    printed = capsys.readouterr()
    assert (
        ("2/2" in printed.err) if (terminal, delay, wanted) == (True, 0, True) else not printed.err
    )
    assert printed.out == ""
