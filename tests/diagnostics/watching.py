"""Most checks need dynamo alone, so their tests spare themselves inductor."""

import inspect
from functools import partial

import torch

trace = partial(torch.compile, backend="eager")


def only(report, kind):
    assert [finding.kind for finding in report.findings] == [kind], str(report)
    assert not report.unchecked
    return report.findings[0]


def assert_clean(report, graphs=None):
    report.raise_if_any()
    assert report.graphs > 0 if graphs is None else report.graphs == graphs


def assert_at(finding, function, text):
    """It points to the line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = (n for n, line in enumerate(lines) if text in line)
    assert (finding.file, finding.line) == (inspect.getsourcefile(function), first + offset)
    assert f"{finding.file}:{finding.line}: " in finding.message


def wrong_backward(target, factor=2):
    """A back end in which the gradient that leaves each `target` is scaled."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * factor

    def backend(module, _):
        for node in module.graph.find_nodes(op="call_method", target=target):
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_function(scale, node.args[:1]))
        module.recompile()
        return module.forward

    def scale(x):
        return Scale.apply(x)

    return backend
