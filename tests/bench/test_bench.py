import json
from functools import partial

import pytest
import torch

from safeops import fla
from safeops_bench import cli, suites
from safeops_bench.__main__ import main
from safeops_bench.cases import cache, fsm, generate, linear, models, recurrent_models
from safeops_bench.harness import measure
from tests.helpers import DEVICE, spy

CPU = ["--device", "cpu"]


@pytest.fixture
def results_of(tmp_path):
    """Runs a command that must succeed, and returns the results that it saved."""

    def run(*argv):
        assert main([*argv, "--json", str(tmp_path / "run.json")]) == 0
        return json.loads((tmp_path / "run.json").read_text())["results"]

    return run


@pytest.fixture
def stand_in_for_fla(monkeypatch):
    """fla needs a GPU, so its peers run on safeops.fla, which takes the same arguments."""
    monkeypatch.setattr(linear, "why_no_fla", lambda device: None)
    monkeypatch.setattr(linear, "fla_operator", lambda x, form: getattr(fla, f"{form}_{x}"))


@pytest.fixture
def tiny_llama(monkeypatch):
    pytest.importorskip("transformers")
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(models, f"{device}_MODEL", ("tiny", (50, 32, 32, 1, 2, 1)))
    monkeypatch.setattr(models, "DECODE_RUNS", 8)
    monkeypatch.setattr(models, "ROUNDS", 1)


def test_constraints(results_of, tiny_llama):
    pytest.importorskip("outlines_core")
    results = results_of("constrain", *CPU, "--batch", "2", "--vocabulary", "400", "--new", "3")
    assert [x["ours"]["error"] for x in results] == [0, 0]
    peers = [peer for x in results for peer in x["peers"]]
    assert [x["name"] for x in peers if x["ratio"] or x["skipped"] == "needs llguidance"] == [
        "llguidance",
        "safeops, free",
        "llguidance, masks alone",
    ]


def on_each_compiler(test):
    """The quick tier compiles nothing, and the thorough one runs inductor."""
    compilers = pytest.mark.parametrize("compiler", ["none", "inductor"], indirect=True)
    return pytest.mark.quick_cases("none")(compilers(test))


@on_each_compiler
def test_all_blocks_with_json_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved, picture = tmp_path / "run.json", tmp_path / "run.png"
    assert main([*CPU, "--json", str(saved), "--plot", str(picture)]) == 0

    printed, run = capsys.readouterr(), json.loads(saved.read_text())
    assert run["format_version"] == 1
    blocks = [result["block"] for result in run["results"]]
    assert blocks == ["linear_attention", "linear_attention", "KVCache", "segment_fsm"]
    for result in run["results"]:
        ours = result["ours"]
        assert result["block"] in printed.out
        assert result["task"] in printed.err  # progress
        assert ours["error"] <= 1e-5
        speed = result["bytes_moved"] / ours["wall"]["median_ms"] * 1e3
        assert result["bandwidth_share"] == pytest.approx(speed / run["copy_bytes_per_s"])
        for peer in result["peers"]:
            assert peer["name"] in printed.out
            if peer["name"] != "fla":
                ratio = peer["wall"]["median_ms"] / ours["wall"]["median_ms"]
                assert peer["ratio"] == pytest.approx(ratio)
    assert picture.read_bytes().startswith(b"\x89PNG")


@on_each_compiler
def test_a_subcommand_takes_shape_and_dtype(results_of):
    options = ["--batch", "1", "--heads", "6", "--kv-heads", "3", "--dtype", "bfloat16"]
    (result,) = results_of(*CPU, "cache", *options)
    assert result["dtype"] == "bfloat16"
    defaults = suites.COMMANDS["cache"].default_shape(torch.device("cpu"))
    assert result["shape"] == defaults | {"batch": 1, "heads": 6, "kv_heads": 3}


def test_the_linear_suites_check_every_variant(monkeypatch, results_of, capsys):
    monkeypatch.setattr(suites, "CPU_LINEAR", (2, 73, 2, 8))
    monkeypatch.setattr(linear, "PACKED_LENGTHS", (5, 50))
    results = results_of("linear-suite", *CPU)
    tasks = [f"forward{x}" for x in ("", ", decay", ", normalize", ", packed")]
    assert [result["task"] for result in results[::2]] == tasks
    assert all(0 < result["ours"]["error"] < 1e-5 for result in results)
    assert all(result["peers"][-1]["ratio"] > 0 for result in results)
    assert "[1, 146, 2, 8]" in capsys.readouterr().out


def test_the_cache_suite_checks_every_variant(monkeypatch, results_of):
    jobs = [(variant, (2, 100, 20)) for variant in suites.COMMANDS["cache"].variants]
    for name in ("CPU_CACHE_JOBS", "GPU_CACHE_JOBS"):
        monkeypatch.setattr(suites, name, jobs)
    results = results_of("cache-suite", "--device", DEVICE)
    tasks = ["decode attention", "decode, paged", "decode, fp8", "decode, roomy", "prefill"]
    assert [result["task"] for result in results] == tasks
    for peer in (peer for result in results for peer in result["peers"]):
        assert "SDPA, " in peer["name"] or peer["ratio"] > 0  # a forced kernel may refuse a shape
    for rows_or_pages in results[:2]:
        assert "sliced SDPA" in [peer["name"] for peer in rows_or_pages["peers"]]


@pytest.mark.parametrize("variant", suites.COMMANDS["latent"].variants)
def test_a_latent_cache_beside_its_peers(variant, results_of):
    sizes = ["--batch", "2", "--live", "20", "--heads", "2", "--dim", "16"]
    (result,) = results_of("latent", "--variant", variant, *sizes, *CPU)
    assert all(peer["ratio"] > 0 for peer in result["peers"])


SMALL_QUEUE = ["generate", "--requests", "3", "--batch", "4", "--prompt", "12", "--new", "5", *CPU]


@pytest.mark.parametrize(("variant", "samples"), [("plain", "1"), ("hybrid", "2")])
def test_generation_beside_its_peers(
    variant, samples, tiny_llama, monkeypatch, results_of, without_fla
):
    monkeypatch.setattr(models, "CPU_MODEL", ("tiny", (200, 32, 32, 4, 2, 1)))
    (result,) = results_of(*SMALL_QUEUE, "--variant", variant, "--samples", samples)
    assert result["ours"]["wall"]["runs"] == 3
    timed = [peer["name"] for peer in result["peers"] if peer["ratio"]]
    assert timed == ["generate", "Decoder, by hand", *["generate_batch"] * (variant == "plain")]


def test_a_job_runs_only_the_peers_that_are_named(tiny_llama, results_of):
    (result,) = results_of(*SMALL_QUEUE, "--peers", "generate")
    assert [x["name"] for x in result["peers"] if x["ratio"]] == ["generate"]
    with pytest.raises(SystemExit):
        main([*SMALL_QUEUE, "--peers", "genrate"])


def test_wrong_tokens_fail_the_generation_benchmark(tiny_llama, monkeypatch):
    monkeypatch.setattr(generate, "_on_engine", lambda _, work: [[7] * n for n in work.counts])
    monkeypatch.setattr(generate, "_generate_batch", lambda *_, **__: 1 / 0)
    assert main([*SMALL_QUEUE, "--samples", "1"]) == 1


SMALL_DELTA = ["--batch", "2", "--heads", "2", "--dim", "16", *CPU]


def test_the_gated_delta_rule_in_a_cache(results_of):
    (result,) = results_of("state", *SMALL_DELTA)
    assert 0 < result["ours"]["error"] < 1e-5
    assert result["peers"][-1]["ratio"] > 0


@on_each_compiler
def test_the_gated_delta_rule_in_a_model(compiler, results_of):
    (result,) = results_of("train", "--length", "20", *SMALL_DELTA)
    assert result["ours"]["error"] < 1e-5
    assert result["ours"]["error"] > 0 or compiler == "none"  # then it is its own reference
    assert result["peers"][-1]["ratio"] > 0


def test_the_delta_suite(monkeypatch, results_of):
    monkeypatch.setattr(suites, "CPU_DELTA", (1, 70, 1, 2, 8))
    results = results_of("delta-suite", *CPU)
    assert [0 < x["ours"]["error"] < 1e-5 for x in results] == [True, True]
    assert [peer["name"] for peer in results[0]["peers"]] == ["FlashQLA", "fla chunk"]


def test_the_layer_and_its_convolution(results_of):
    results = results_of("conv", "--length", "20", "--channels", "8", *CPU)
    assert all(x["peers"][-1]["error"] < 1e-5 for x in results)
    for variant in ("plain", "decode"):
        results += results_of("layer", "--length", "20", "--variant", variant, *SMALL_DELTA)
    assert [x["ours"]["error"] < 1e-5 for x in results] == [True] * 5


def test_a_hybrids_training_step(tiny_llama, monkeypatch, results_of, without_fla):
    monkeypatch.setattr(models, "CPU_MODEL", ("tiny", (200, 32, 32, 4, 2, 1)))
    (result,) = results_of("train-hybrid", "--length", "20", *CPU)
    assert result["peers"][0]["error"] < 1e-4
    assert result["peers"][0]["ratio"] > 0


@pytest.mark.thorough
@pytest.mark.usefixtures("stand_in_for_fla", "without_fla")
@pytest.mark.parametrize("variant", recurrent_models.VARIANTS)
def test_a_recurrent_models_training_step(variant, monkeypatch, results_of):
    monkeypatch.setattr(recurrent_models, "VOCABULARY", 50)
    sizes = ["--length", "20", "--heads", "1", "--blocks", "4" if variant == "kda" else "1"]
    (result,) = results_of("train-recurrent", "--variant", variant, *sizes, *CPU)
    assert [peer["error"] < 1e-4 and peer["ratio"] > 0 for peer in result["peers"]] == [True] * 3


@pytest.mark.usefixtures("stand_in_for_fla")
@pytest.mark.parametrize("variant", suites.COMMANDS["channel"].variants)
def test_kda_and_gla_beside_fla(variant, results_of):
    sizes = ["--length", "40", "--heads", "2", "--dim", "8"]
    results = results_of("channel", "--variant", variant, *sizes, *CPU)
    assert [x["task"] for x in results] == [f"forward{x}, {variant}" for x in ("", " + backward")]
    for contender in (each for x in results for each in (x["ours"], *x["peers"])):
        assert 0 < contender["error"] < 1e-5


@pytest.mark.usefixtures("stand_in_for_fla")
@pytest.mark.parametrize(
    "command",
    [
        "linear --variant decay",
        "linear --variant delta",
        "state",
        *(f"delta --length 70 --variant {x}" for x in suites.COMMANDS["delta"].variants),
    ],
)
def test_flas_peers_do_the_same_job(command, results_of):
    results = results_of(*command.split(), *SMALL_DELTA)
    peers = [x for result in results for x in result["peers"] if x["name"].startswith("fla ")]
    assert peers
    assert all(peer["error"] < 1e-5 for peer in peers)


@pytest.mark.parametrize(
    "compiler", ["none", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True
)
def test_the_fsm_suite(monkeypatch, results_of):
    monkeypatch.setattr(suites, "CPU_TOKENS", [(2, 40), (1, 1000)])
    monkeypatch.setattr(fsm, "MOST_LOOPED", 100)
    results = results_of("fsm-suite", *CPU)
    blocks = ["segment_fsm"] * 2 + ["TokenFSM"] * 3 + ["scan"]
    assert [result["block"] for result in results] == blocks
    assert all(peer["ratio"] > 0 for result in results for peer in result["peers"])
    assert results[1]["ours"]["peak_bytes"] >= 10 * 1000  # the results
    assert results[1]["peers"][0]["peak_bytes"] == 8 * 1000


@pytest.mark.parametrize("compiler", ["inductor"], indirect=True)  # whose back end it replaces
def test_compile_time_is_taken_afresh_and_drawn(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    graphs, torch_compile = [], torch.compile

    def backend(graph, _):
        graphs.append(torch.compiler.config.force_disable_caches)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch_compile, backend=backend))
    monkeypatch.setattr(fsm, "COMPILE_LENGTHS", (9,))
    monkeypatch.setattr(fsm, "UNROLLED_LENGTHS", (2, 3))
    monkeypatch.setattr(fsm, "COMPILE_TRIES", 1)
    assert main(["compile-time", *CPU, "--plot", str(tmp_path / "run.svg")]) == 0
    assert graphs == [True] * 6
    assert "where loop, unrolled" in (tmp_path / "run.svg").read_text()
    assert main(["compile-time", *CPU, "--variant", "op"]) == 0
    assert len(graphs) == 7


DECODE = ["decode", "--capacity", "8", "--live", "5", "--dtype", "float32", "--device", DEVICE]


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_llama")
@pytest.mark.parametrize("compiler", ["inductor"], indirect=True)
def test_a_watched_decode_step(results_of):
    from safeops.diagnostics.moving_input import Addresses

    with spy(Addresses, "call") as watched:
        (result,) = results_of(*DECODE, "--variant", "watched")
    (peer,) = result["peers"]
    assert result["ours"]["wall"]["runs"] <= watched.call_count < 2 * peer["wall"]["runs"]


@on_each_compiler
@pytest.mark.usefixtures("tiny_llama")
def test_a_whole_decode_step(results_of):
    (result,) = results_of(*DECODE)
    assert (result["dtype"], result["ours"]["wall"]["runs"]) == ("float32", 8)
    errors = {peer["name"]: peer["error"] < 1e-4 for peer in result["peers"] if peer["ratio"]}
    assert errors == dict.fromkeys(["safeops, eager", "DynamicCache", "StaticCache of 8"], True)


@pytest.mark.usefixtures("tiny_llama", "stand_in_for_fla")
def test_the_eager_suite(monkeypatch, results_of):
    monkeypatch.setattr(torch, "compile", None)
    monkeypatch.setattr(measure, "BACK_TO_BACK", 3)
    monkeypatch.setattr(cache, "EAGER_STATE_STEPS", 4)  # so that the sequence starts again
    results = results_of("eager", "--dtype", "float32", "--device", DEVICE)
    assert [(x["block"], x["task"], x["peers"][0]["name"]) for x in results] == [
        ("linear_attention", "eager call", "fla fused_recurrent"),
        ("KVCache", "eager call", "write + sliced SDPA"),
        ("KVCache", "eager call, paged", "write + sliced SDPA"),
        ("StateCache", "eager call", "fla fused_recurrent"),
        ("Decoder", "decode step, tiny, eager", "DynamicCache"),
    ]
    for found in (x for result in results for x in (result["ours"], *result["peers"])):
        assert found["error"] < 1e-4
        assert found["wall"]["median_ms"] > 0
        assert found["replay"] is None


def test_back_to_back_calls_give_the_time_of_one(monkeypatch):
    calls = []
    monkeypatch.setattr(measure.time, "perf_counter", lambda: len(calls))  # a second for each call
    assert measure.wall(lambda: calls.append(None), torch.device("cpu"), calls=7).median_ms == 1000


@pytest.mark.parametrize("command", ["decode", "eager"])
def test_a_whole_model_needs_transformers(command, monkeypatch, capsys):
    monkeypatch.setattr(cli, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="2"):
        main([command])
    assert f"{command} needs transformers; install safeops with its [hf]" in capsys.readouterr().err


@on_each_compiler
def test_one_linear_variant(capsys):
    assert main(["linear", *CPU, "--variant", "packed"]) == 0
    assert "safeops, plain*" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.parametrize("compiler", ["inductor"], indirect=True)
def test_a_gpu_is_timed_by_replay(results_of):
    (result,) = results_of("cache", "--batch", "2")
    ours, peer = (found["replay"]["median_ms"] for found in (result["ours"], result["peers"][0]))
    assert result["peers"][0]["ratio"] == pytest.approx(peer / ours)
    assert result["ours"]["peak_bytes"] >= 2 * 32 * 128 * 2  # the output


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_result_is_not_timed(factor, monkeypatch, tmp_path, capsys):
    right, saved = linear._ours, tmp_path / "run.json"
    monkeypatch.setattr(linear, "_ours", lambda q, k, v: right(q, k, v) * factor)
    assert main(["linear", *CPU, "--json", str(saved)]) == 1
    assert "safeops: wrong result" in capsys.readouterr().out
    assert "NaN" not in saved.read_text()
    assert [result["ours"]["wall"] for result in json.loads(saved.read_text())["results"]] == [
        None
    ] * 2


def test_missing_and_failing_peers_are_shown_as_such(monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("[bold]no[/bold] luck")

    monkeypatch.setattr(linear, "find_spec", lambda name: None)
    monkeypatch.setattr(linear, "_softmax", fail)
    assert main(["linear", *CPU]) == 0
    printed = capsys.readouterr().out
    assert "fla: not installed" in printed
    assert "softmax SDPA: failed (RuntimeError: [bold]no[/bold] luck)" in printed


def test_a_shape_that_cant_be_allocated(capsys):
    assert main(["linear", *CPU, "--batch", str(2**30), "--length", str(2**30)]) == 1
    assert "doesn't fit in memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["linear", "--length", "0"], "whole number from 1"),
        (["fsm", "--dtype", "float32"], "invalid choice"),
        (["machine", "--states", "32768"], "states must be at most 32767"),
        (["cache", "--live", "9", "--capacity", "8"], "live must be at most capacity=8"),
        (["cache", "--heads", "3", "--kv-heads", "2"], "multiple of kv_heads=2"),
        (["--device", "cuda:99"], "this machine has cpu"),
        (["--json", "no/such/folder.json"], "folder that can be written"),
        (["--plot", "picture.txt"], "argument --plot"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    printed = capsys.readouterr().err
    assert message in printed
    assert "memory bandwidth" not in printed
