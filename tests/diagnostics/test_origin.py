"""Where a mismatch starts, and the script that shows it."""

import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import lowering
from torch.utils.checkpoint import checkpoint

from safeops import watch
from safeops.diagnostics.compare import narrow
from safeops.diagnostics.compare.script import Script
from tests.diagnostics.test_compare import faulty
from tests.diagnostics.test_gradients import doubled_in_place, with_an_undeclared_write
from tests.diagnostics.watching import assert_at, assert_clean, only
from tests.helpers import randn


def long_model(x, secret_weight):
    for _ in range(5):
        x = (x @ secret_weight).softmax(-1) + x
    first, second = x.chunk(2, -1)
    with torch.no_grad():
        gate = second.sigmoid()
    x = (first * gate).view(x.shape[0], -1).erf()
    return x.cumsum(0).exp()


def swapping(module, _):
    """A back end that takes one operation for another."""
    for node in module.graph.find_nodes(op="call_method", target="erf"):
        node.target = "tanh"
    module.recompile()
    return module.forward


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_first_operation_is_named_and_not_the_last(dynamic):
    with watch(compare=True) as report:
        torch.compile(long_model, backend=swapping, dynamic=dynamic)(randn(3, 8), randn(8, 8))
    finding = only(report, "mismatch")
    assert (finding.operation, finding.direction, finding.stage) == ("erf", "forward", "swapping")
    assert_at(finding, long_model, ".erf()")
    assert torch.is_grad_enabled()


def test_within_a_checkpoint_too():
    def backend(module, _):
        for part in module.modules():
            swapping(part, _)
        return module.forward

    step = torch.compile(partial(checkpoint, long_model, use_reentrant=False), backend=backend)
    with watch(compare=True) as report:
        step(randn(3, 8), randn(8, 8))
    assert_at(only(report, "mismatch"), long_model, ".erf()")


def test_a_search_that_runs_out_of_time_names_no_operation(monkeypatch):
    monkeypatch.setattr(narrow, "SECONDS", 0)
    with watch(compare=True) as report:
        torch.compile(long_model, backend=swapping)(randn(3, 8), randn(8, 8))
    finding = only(report, "mismatch")
    assert (finding.operation, finding.stage) == (None, "swapping")


@pytest.mark.thorough
def test_a_wrong_lowering_is_inductors_and_its_kernel_is_shown(monkeypatch):
    aten = torch.ops.aten
    monkeypatch.setitem(lowering.lowerings, aten.erf.default, lowering.lowerings[aten.tanh.default])
    with torch.compiler.config.patch(force_disable_caches=True), watch(compare=True) as report:
        torch.compile(lambda x, w: ((x.sin() @ w).erf() @ w).cos())(randn(8, 8), randn(8, 8))
    finding = only(report, "mismatch")
    assert (finding.operation, finding.stage) == ("erf", "inductor")
    name, _, place = finding.kernel.partition(", at ")
    assert "erf" in name
    assert [Path(place.rpartition(":")[0])] == report.code_paths  # and none of the search's
    assert f"Kernel: {finding.kernel}" in finding.message


@pytest.mark.parametrize(
    ("function", "spoil", "text"),
    [
        (lambda x: x * 1, lambda out, xs: out.__setitem__(0, xs[0]), "`x` compiled, but not in"),
        (lambda x: x[1:], lambda out, _: out.append(out.pop().clone()), "`x` in eager, but not"),
        (
            lambda x: (x + 0, x - 0),
            lambda out, _: out.__setitem__(1, out[0]),
            "the result of `sub`",
        ),
    ],
    ids=["an input", "no input", "another output"],
)
def test_aliasing(function, spoil, text):
    with watch(compare=True) as report:
        torch.compile(function, backend=faulty(spoil))(randn(4))
    assert f"shares memory with {text}" in only(report, "mismatch").message


@pytest.mark.thorough
@pytest.mark.parametrize(
    "function", [lambda x: x + 0, lambda x: x.T.reshape(-1)[:], lambda x: (x * 1).T.contiguous().T]
)
def test_inductors_aliasing_is_reported_just_where_it_differs(function):
    def aliases(function):
        return function(x := randn(4, 4)).untyped_storage() is x.untyped_storage()

    with watch(compare=True) as report:
        differs = aliases(torch.compile(function)) != aliases(function)
    assert [finding.stage for finding in report.findings] == ["inductor"] * differs


def test_an_output_that_has_lost_its_gradient():
    backend = faulty(lambda out, _: out.append(out.pop().detach()))
    with watch(compare=True) as report:
        torch.compile(torch.sin, backend=backend)(randn(4).requires_grad_())
    assert "requires gradients in eager, but not compiled" in only(report, "mismatch").message


def with_a_forward_write(x, secret_weight):
    scratch = torch.zeros_like(x)
    secret_sum = doubled_in_place((x * secret_weight).sin(), scratch)
    return secret_sum.cos() + 2 * scratch


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["forward", "backward", "dropout"])
def test_a_script_shows_it_alone_and_holds_no_data(fault, tmp_path):
    x, weight = (1234.5678 + randn(16) / 1e3).requires_grad_(fault != "forward"), randn(16)
    (tmp_path / "mismatch_1.py").write_text("mine")
    function = {
        "forward": with_a_forward_write,
        "backward": lambda x, secret_weight: with_an_undeclared_write(x * secret_weight),
        "dropout": lambda x, secret_weight: F.dropout(x * secret_weight, 0.5).sin(),
    }[fault]
    budget = torch._functorch.config.patch(activation_memory_budget=float(fault != "dropout"))
    with budget, watch(repro=tmp_path) as report:
        out = torch.compile(function)(x, weight)
        if x.requires_grad:
            out.sum().backward()
    if fault == "dropout" and torch.__version__ >= "2.14" and not report.findings:
        pytest.skip("this torch saves the mask")
    assert only(report, "mismatch").repro == str(tmp_path / "mismatch_2.py"), report
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mismatch_1.py", "mismatch_2.py"]
    assert (tmp_path / "mismatch_1.py").read_text() == "mine"
    text = (tmp_path / "mismatch_2.py").read_text()
    assert not [x for x in ("1234", "secret", "import safeops", "tests", "/") if x in text]
    assert len(text.splitlines()) < 90


@pytest.mark.thorough
def test_a_script_with_the_real_data(tmp_path):
    x = randn(16)
    with watch(repro=tmp_path, repro_data=True) as report:
        torch.compile(lambda x: doubled_in_place(x, y := torch.zeros_like(x)) + y)(x)
    script = Path(only(report, "mismatch").repro)
    assert any(torch.equal(saved, x) for saved in torch.load(script.with_suffix(".pt"))[0])


KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def scale(source, target, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


@torch.compile
def program(x):
    y = torch.empty_like(x)
    scale[(1,)](x.sin(), y, BLOCK=16)
    return y.cos()
"""


@pytest.mark.cuda
def test_a_script_has_the_users_triton_kernel(tmp_path):
    (tmp_path / "mine.py").write_text(KERNEL)
    graphs, x = [], randn(16)
    program = runpy.run_path(str(tmp_path / "mine.py"))["program"]
    with watch(compare=True) as report:
        expected = program(x)
    assert_clean(report, graphs=1)
    torch.compile(program.__wrapped__, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    (script := Script(with_data=False)).add_graph("graph", graphs[0])
    (tmp_path / "script.py").write_text(str(script))
    graph = runpy.run_path(str(tmp_path / "script.py"))["graph"]
    torch.testing.assert_close(torch.compile(graph)(x)[0], expected)


def test_no_script_is_written_that_doesnt_show_it(tmp_path):
    with watch(repro=tmp_path) as report:
        torch.compile(long_model, backend=swapping)(randn(3, 8), randn(8, 8))
    assert "No script was written: " in only(report, "mismatch").message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"repro": 1}, {"repro": __file__}, {"repro_data": True}])
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match="repro"):
        watch(**options)
