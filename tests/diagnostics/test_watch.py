"""The watch itself: what it covers, what it leaves behind, and what it says when it can't see."""

import gc
import json
import logging
import sys
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch._inductor.cudagraph_trees
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import counters
from torch._inductor import output_code
from torch.nn.attention.flex_attention import flex_attention

from safeops import watch
from safeops._compat import hooks
from safeops.diagnostics import CompileFaultError
from tests.diagnostics.watching import assert_at, assert_clean, only, trace
from tests.helpers import DEVICE, randn, tiny_model


def broken(x):
    return x + x.sin().sum().item()


def torchs_functions():
    """Every function of dynamo's and inductor's modules and classes."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch._dynamo", "torch._inductor")) and "config" not in name:
            classes = [x for x in vars(module).values() if issubclass(type(x), type)]
            for owner in (module, *classes):
                found |= {
                    (name, owner.__name__, key): x
                    for key, x in vars(owner).items()
                    if type(x) in (type(broken), staticmethod) or key == "save_output_code"
                }
    return found


@pytest.mark.quick_cases("KeyError")
@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_leaving_restores_everything(error):
    with watch():  # loads the modules
        trace(broken)(torch.ones(2))
    before, level = torchs_functions(), logging.getLogger("torch._dynamo").level
    settings = torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy()
    with pytest.raises(error) if error else nullcontext(), watch(compare=True) as report:
        assert torchs_functions() != before
        trace(broken)(torch.ones(2))
        if error:
            raise error
    only(report, "graph_break")
    assert torchs_functions() == before
    assert logging.getLogger("torch._dynamo").level == level
    assert settings == (
        torch._dynamo.config.get_config_copy(),
        torch._inductor.config.get_config_copy(),
    )


def test_afterwards_its_graphs_run_on_and_hold_nothing_of_it():
    holder = nn.Linear(2, 2)
    step = trace(holder)
    with watch(compare=True) as report:
        step(torch.ones(2))
    counters.clear()
    for _ in range(40):
        holder.bias = nn.Parameter(torch.rand(2))
        assert torch.equal(step(torch.ones(2)), holder(torch.ones(2)))
    assert counters["stats"]["unique_graphs"] == 0
    assert_clean(report, graphs=1)
    report = weakref.ref(report)
    gc.collect()
    assert report() is None


def test_code_that_was_compiled_earlier_is_covered():
    step = trace(broken)
    step(torch.ones(2))
    for _ in range(2):
        with watch() as report:
            step(torch.ones(2))
        only(report, "graph_break")


def test_nested_watches_both_see():
    with watch(compare=True) as outer, watch() as inner:
        trace(broken)(torch.ones(2))
    assert only(outer, "graph_break") == only(inner, "graph_break")
    assert outer.graphs == inner.graphs


def test_another_thread_is_covered():
    with watch() as report:
        thread = threading.Thread(target=trace(broken), args=[torch.ones(2)])
        thread.start()
        thread.join()
    only(report, "graph_break")


@pytest.mark.thorough
def test_code_paths_come_from_cache_hits_too_and_include_the_backward_pass():
    sources = []
    for _ in range(2):
        counters.clear()
        with watch() as report:
            torch.compile(lambda x: x.erf().sum())(randn(5).requires_grad_()).backward()
        sources.append([path.read_text() for path in report.code_paths])
    assert counters["inductor"]["fxgraph_cache_hit"] == 2
    for forward, backward in sources:
        assert "erf" in forward
        assert "tangents" in backward
        assert ("triton.jit" if DEVICE == "cuda" else "#include") in forward


def test_a_renamed_hook_is_reported_and_the_other_checks_go_on(monkeypatch):
    monkeypatch.delattr(torch._inductor.cudagraph_trees.CUDAGraphTreeManager, "record_function")
    with watch() as report:
        trace(broken)(torch.ones(2))
    assert list(report.unchecked) == ["recordings"]
    assert [finding.kind for finding in report.findings] == ["graph_break"]
    assert "Not checked, recordings" in str(report)


@pytest.mark.parametrize(
    ("owner", "name", "check"),
    [
        (OutputGraph, "call_user_compiler", "moving_input"),
        (InstructionTranslatorBase, "log_graph_break", "graph_break"),
        (torch._dynamo.convert_frame, "_compile", "recompile"),
    ],
)
def test_a_hook_that_torch_never_calls_is_no_clean_run(owner, name, check):
    original = getattr(owner, name)
    with watch() as report:
        setattr(owner, name, original)
        trace(broken)(torch.ones(2))
    with pytest.raises(CompileFaultError, match=f"Not checked, {check}"):
        report.raise_if_any()


def test_a_check_that_fails_doesnt_stop_the_program(monkeypatch):
    monkeypatch.setattr(hooks, "describe", lambda *_: {}["moved"])
    with watch(compare=True) as report:
        assert trace(lambda x: x + 1)(torch.ones(())) == 2
    assert {"moving_input", "mismatch"} <= set(report.unchecked)


def test_it_says_when_nothing_was_compiled():
    with watch() as report:
        torch.ones(2).sin()
    assert str(report) == "Nothing was compiled, so nothing was checked."
    with torch.compiler.set_stance("force_eager"), watch() as report:
        trace(broken)(torch.ones(2))
    with pytest.raises(CompileFaultError, match="turned off"):
        report.raise_if_any()


def test_raise_if_any_and_to_dict_carry_the_findings():
    with watch() as report:
        trace(broken)(torch.ones(2))
    with pytest.raises(AssertionError, match=r"graph_break: (.*\n)+1 finding in"):
        report.raise_if_any()
    (saved,) = json.loads(json.dumps(report.to_dict()))["findings"]
    assert saved == vars(report.findings[0])


@pytest.mark.parametrize(
    "arguments", [{"compare": 1}, {"max_nodes": 0}, {"max_nodes": 1.5}, {"max_nodes": None}]
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        watch(**arguments)


@pytest.mark.quick_cases("model")
@pytest.mark.parametrize("compiled", ["model", "optimizer", "whole step"])
def test_training_is_clean(compiled):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 100)  # it wraps the optimizer's step
    forward = model if compiled == "whole step" else trace(model)
    update = trace(optimizer.step) if compiled == "optimizer" else optimizer.step

    def step(x):
        forward(x).square().mean().backward()
        update()
        optimizer.zero_grad()

    with watch(compare=True) as report:
        for _ in range(40):
            (trace(step) if compiled == "whole step" else step)(torch.randn(5, 4))
    assert_clean(report)


@pytest.mark.thorough
@pytest.mark.parametrize("faulty", [False, True])
def test_only_the_models_own_breaks_count_under_ddp(faulty):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(broken(x) if faulty else x)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = trace(nn.parallel.DistributedDataParallel(Model(2, 2)))
        with watch(compare=True) as report:
            for _ in range(3):
                model(torch.ones(2)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    if faulty:
        assert_at(only(report, "graph_break"), broken, "item()")
    else:
        assert_clean(report, graphs=1)
        assert not report.skipped_traces


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_covered_where_the_user_compiles_it():
    x = randn(1, 1, 16, 16)
    with watch() as report:
        flex_attention(x, x, x)
        assert report.graphs == 0
        trace(flex_attention)(x, x, x)
    assert_clean(report, graphs=1)


@pytest.mark.thorough
def test_a_stock_transformers_model_is_clean():
    pytest.importorskip("transformers")
    model = tiny_model(num_hidden_layers=3)
    model.forward = trace(model.forward)
    prompt = torch.randint(3, 97, (2, 5), device=DEVICE)
    with watch(compare=True) as report:
        model.generate(
            prompt, min_new_tokens=40, max_new_tokens=40, cache_implementation="static",
            disable_compile=True,
        )  # fmt: skip
        model.generate(prompt, min_new_tokens=40, max_new_tokens=40)
    assert_clean(report)


@pytest.mark.quick_cases("reduce-overhead")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_write_to_an_argument_matters_only_under_cuda_graphs(mode):
    with watch() as report:
        torch.compile(lambda total, x: total.add_(x).sum(), mode=mode)(randn(3), randn(3))
    if mode is None:
        assert_clean(report, graphs=1)
    else:
        assert "writes to `total`," in only(report, "cudagraph_skipped").message


def test_skips_are_put_plainly_also_those_that_torch_doesnt_log(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(output_code, "cudagraph_partition_post_compile", lambda *_: None)
    info = SimpleNamespace(cudagraph_fail_reasons=["non-Tensor inputs"])
    with watch() as report:
        twice = "skipping cudagraphs due to " * 2  # as torch has it
        output_code.log_cudagraph_skip_and_bump_counter(twice + "multiple devices")
        output_code.cudagraph_partition_post_compile([], SimpleNamespace(cudagraph_info=info))
    assert [finding.message.splitlines()[0] for finding in report.findings] == [
        "CUDA graphs are skipped, due to multiple devices.",
        "CUDA graphs are skipped, due to non-Tensor inputs.",
    ]
