import json
from functools import partial

import pytest
import torch

from safeops.diagnostics.addresses import Addresses
from safeops_bench import (
    cache,
    cache_suite,
    compile_time,
    decode,
    fsm,
    fsm_suite,
    linear,
    linear_suite,
    timing,
)
from safeops_bench.cli import main
from tests.helpers import DEVICE, spy

CPU = ["--device", "cpu"]


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(timing, "MAX_RUNS", 5)
    monkeypatch.setattr(timing, "DEFAULT_COPY_BYTES", 2**20)
    monkeypatch.setenv("COLUMNS", "200")
    for module, shape in (
        (linear, {"length": 70, "heads": 2, "dim": 8}),
        (cache, {"capacity": 32, "live": 5}),
        (fsm, {"length": 40}),
    ):
        monkeypatch.setattr(module, "CPU_SHAPE", module.CPU_SHAPE | shape)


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


def test_a_subcommand_takes_shape_and_dtype(tmp_path):
    saved = tmp_path / "run.json"
    options = ["--batch", "1", "--heads", "6", "--kv-heads", "3", "--dtype", "bfloat16"]
    assert main([*CPU, "--json", str(saved), "cache", *options]) == 0
    (result,) = json.loads(saved.read_text())["results"]
    assert result["dtype"] == "bfloat16"
    assert result["shape"] == cache.CPU_SHAPE | {"batch": 1, "heads": 6, "kv_heads": 3}


def test_the_linear_suite_checks_every_variant(monkeypatch, tmp_path, capsys):
    jobs = [((2, 70 + n, 2, 8), variant) for n, variant in enumerate(linear.VARIANTS)]
    monkeypatch.setattr(linear_suite, "CPU_JOBS", jobs)
    monkeypatch.setattr(linear, "PACKED_LENGTHS", (5, 50))
    saved = tmp_path / "run.json"
    assert main(["linear-suite", *CPU, "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())["results"]
    assert [result["task"] for result in results[::2]] == [
        *("forward", "forward, decay", "forward, normalize", "forward, packed", "forward, delta")
    ]
    assert all(0 < result["ours"]["error"] < 1e-5 for result in results)
    assert all(result["peers"][-1]["ratio"] > 0 for result in results)
    assert "[1, 146, 2, 8]" in capsys.readouterr().out


def test_the_cache_suite_checks_every_variant(monkeypatch, tmp_path):
    jobs = [((2, 100, 20), variant) for variant in cache.VARIANTS]
    for name in ("CPU_JOBS", "GPU_JOBS"):
        monkeypatch.setattr(cache_suite, name, jobs)
    saved = tmp_path / "run.json"
    assert main(["cache-suite", "--device", DEVICE, "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())["results"]
    assert [result["task"] for result in results] == [
        *("decode attention", "decode, paged", "decode, fp8", "decode, roomy", "prefill")
    ]
    for peer in (peer for result in results for peer in result["peers"]):
        assert "SDPA, " in peer["name"] or peer["ratio"] > 0  # a forced kernel may refuse a shape


@pytest.mark.parametrize(
    "options", [["state"], ["train", "--length", "20"]], ids=["state", "train"]
)
def test_the_gated_delta_rule_in_a_cache_and_a_model(options, tmp_path):
    saved, sizes = tmp_path / "run.json", ["--batch", "2", "--heads", "2", "--dim", "16"]
    assert main([*options, *sizes, *CPU, "--json", str(saved)]) == 0
    (result,) = json.loads(saved.read_text())["results"]
    assert 0 < result["ours"]["error"] < 1e-5
    assert result["peers"][-1]["ratio"] > 0


@pytest.mark.slow
def test_the_fsm_suite(monkeypatch, tmp_path):
    monkeypatch.setattr(fsm_suite, "CPU_SIZES", [(2, 40), (1, 1000)])
    monkeypatch.setattr(fsm, "MOST_LOOPED", 100)
    saved = tmp_path / "run.json"
    assert main(["fsm-suite", *CPU, "--json", str(saved)]) == 0
    results = json.loads(saved.read_text())["results"]
    assert [result["block"] for result in results] == ["segment_fsm"] * 2 + ["TokenFSM"] * 3 + [
        "scan"
    ]
    assert all(peer["ratio"] > 0 for result in results for peer in result["peers"])
    assert results[1]["ours"]["peak_bytes"] >= 10 * 1000  # the results
    assert results[1]["peers"][0]["peak_bytes"] == 8 * 1000


def test_compile_time_is_taken_afresh_and_drawn(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    graphs, torch_compile = [], torch.compile

    def backend(graph, _):
        graphs.append(torch.compiler.config.force_disable_caches)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch_compile, backend=backend))
    for name, value in {"LENGTHS": (9,), "UNROLLED_LENGTHS": (2, 3), "TRIES": 1}.items():
        monkeypatch.setattr(compile_time, name, value)
    assert main(["compile-time", *CPU, "--plot", str(tmp_path / "run.svg")]) == 0
    assert graphs == [True] * 6
    assert "where loop, unrolled" in (tmp_path / "run.svg").read_text()
    assert main(["compile-time", *CPU, "--variant", "op"]) == 0
    assert len(graphs) == 7


@pytest.fixture
def run_decode(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    for name in ("CPU_MODEL", "GPU_MODEL"):
        monkeypatch.setattr(decode, name, ("tiny", (50, 32, 32, 1, 2, 1)))
    monkeypatch.setattr(decode, "RUNS", 8)
    for name in ("ROUNDS", "GPU_ROUNDS"):
        monkeypatch.setattr(decode, name, 1)
    saved = tmp_path / "run.json"
    options = ["--capacity", "8", "--live", "5", "--dtype", "float32", "--device", DEVICE]

    def run(*more):
        assert main(["decode", *options, *more, "--json", str(saved)]) == 0
        (result,) = json.loads(saved.read_text())["results"]
        return result

    return run


@pytest.mark.slow
def test_a_watched_decode_step(run_decode):
    with spy(Addresses, "call") as watched:
        result = run_decode("--variant", "watched")
    (peer,) = result["peers"]
    assert result["ours"]["wall"]["runs"] <= watched.call_count < 2 * peer["wall"]["runs"]


def test_a_whole_decode_step(run_decode):
    result = run_decode()
    assert (result["dtype"], result["ours"]["wall"]["runs"]) == ("float32", 8)
    errors = {peer["name"]: peer["error"] < 1e-4 for peer in result["peers"] if peer["ratio"]}
    assert errors == dict.fromkeys(["safeops, eager", "DynamicCache", "StaticCache of 8"], True)


def test_one_linear_variant(capsys):
    assert main(["linear", *CPU, "--variant", "packed"]) == 0
    assert "safeops, plain*" in capsys.readouterr().out


@pytest.mark.cuda
def test_a_gpu_is_timed_by_replay(tmp_path):
    saved = tmp_path / "run.json"
    assert main(["cache", "--batch", "2", "--json", str(saved)]) == 0
    (result,) = json.loads(saved.read_text())["results"]
    ours, peer = (found["replay"]["median_ms"] for found in (result["ours"], result["peers"][0]))
    assert result["peers"][0]["ratio"] == pytest.approx(peer / ours)
    assert result["ours"]["peak_bytes"] >= 2 * 32 * 128 * 2  # the output


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_result_is_not_timed(factor, monkeypatch, tmp_path, capsys):
    right, saved = linear._ours, tmp_path / "run.json"
    monkeypatch.setattr(linear, "_ours", lambda q, k, v: right(q, k, v) * factor)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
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
        (["machine", "--states", "257"], "states must be at most 256"),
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
