"""The ops of a fused scan. The step is an argument, as text, so a graph has one node for it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._backend import without_autocast
from safeops._compat.steps import version
from safeops._ops import define_op
from safeops._plans import planned
from safeops.loops.fused import program
from safeops.loops.fused.passes import Scan, passes_for
from safeops.loops.fused.program import Key
from safeops.loops.fused.sweeps import gradient_sources
from safeops.loops.ops import opaque_clone

_SCAN = (
    "str program, Tensor[] init, Tensor[] xs, Tensor[] closures, SymInt[] sizes, int dim, "
    "bool reverse, int chunks, str backend"
)


class Seeds(NamedTuple):
    saved: list[Tensor]
    gradients: list[Tensor]
    seeded: list[int]  # which output each gradient is of
    wanted: list[int]  # which of init, xs and the closures to find gradients for


def _fake_forward(scan: Scan) -> list[Tensor]:
    step, device = program.loads(scan.program), scan.xs[0].device
    inputs = scan.step_inputs(lambda x, shape: x.new_empty(shape))
    with without_autocast(device):
        ys = program.evaluate(step.outputs[step.carried :], inputs, device)
        kept = program.evaluate(step.kept, inputs, device)
    return [*(x.new_empty(x.shape) for x in scan.init), *scan.new_ys(ys), *scan.new_saved(kept)]


@define_op(f"scan_forward({_SCAN}) -> Tensor[]", fake=_fake_forward)
def scan_forward(scan: Scan) -> list[Tensor]:
    with without_autocast(scan.xs[0].device), torch.no_grad():
        return list(_forward(*scan))


@planned
def _forward(*fields: Any) -> tuple[Tensor, ...]:
    scan = Scan(*fields)
    return tuple(passes_for(scan).forward(scan))


def _wanted(scan: Scan, seeds: Seeds) -> list[Key]:
    keys = list(scan.tensors)
    return [keys[n] for n in seeds.wanted]


def _fake_backward(scan: Scan, seeds: Seeds) -> list[Tensor]:
    inputs = [(key[0], scan.tensors[key]) for key in _wanted(scan, seeds)]
    return [torch.empty_like(x) if role == "x" else x.new_empty(x.shape) for role, x in inputs]


@define_op(
    f"scan_backward({_SCAN}, Tensor[] saved, Tensor[] gradients, int[] seeded, int[] wanted)"
    " -> Tensor[]",
    fake=_fake_backward,
)
def scan_backward(scan: Scan, seeds: Seeds) -> list[Tensor]:
    gradients = dict(zip(seeds.seeded, seeds.gradients, strict=True))
    with without_autocast(scan.xs[0].device), torch.no_grad():
        return passes_for(scan).backward(scan, seeds.saved, gradients, _wanted(scan, seeds))


@define_op(f"scan({_SCAN}) -> Tensor[]", fake=None)
def fused_scan(scan: Scan) -> list[Tensor]:
    """The last carry and the ys. A gradient that no output's reaches is None, as in eager."""
    tensors = scan.tensors
    needs = {key for key, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
    if not needs:
        return scan_forward(scan._replace(chunks=0))
    return list(FusedScan.apply(scan, needs, *tensors.values()))  # type: ignore[no-untyped-call]


def _with_tensors(scan: Scan, tensors: Sequence[Tensor]) -> Scan:
    remaining = iter(tensors)
    init, xs, closures = ([next(remaining) for _ in x] for x in (scan.init, scan.xs, scan.closures))
    return scan._replace(init=init, xs=xs, closures=closures)


@lru_cache(maxsize=256)
def _sources(text: str) -> dict[Key, set[int]]:
    return gradient_sources(program.loads(text))


class FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan: Scan, needs: set[Key], *tensors: Tensor) -> tuple[Tensor, ...]:
        step = program.loads(scan.program)
        results = scan_forward(_with_tensors(scan, tuple(x.detach() for x in tensors)))
        outputs, saved = results[: len(step.outputs)], results[len(step.outputs) :]
        ctx.sources = {key: x for key, x in _sources(scan.program).items() if key in needs}
        ctx.untraced = needs - step.differentiated
        ctx.scan = _with_tensors(scan, (None,) * len(tensors))  # type: ignore[arg-type]
        # A later write to an input mustn't reach the backward pass. In a graph, a copy that turns
        # out not to be needed is dropped.
        ctx.originals = {
            n: (x, version(x)) for n, x in enumerate(tensors) if version(x) is not None
        }
        ctx.save_for_backward(*(opaque_clone(x.detach()) for x in tensors), *saved)
        ctx.set_materialize_grads(False)
        differentiable = set().union(*ctx.sources.values())
        if not ctx.untraced:
            ctx.mark_non_differentiable(
                *(x for n, x in enumerate(outputs) if n not in differentiable)
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A fused scan has no second derivative, so it refuses create_graph=True. "
                "Call it uncompiled, with the default backend."
            )
        if ctx.untraced:
            raise RuntimeError(
                "This scan was exported with an input that needed no gradient, and now it needs "
                "one. Export it again, with grad enabled and that input requiring grad."
            )
        tensors = list(ctx.saved_tensors)
        for n, (x, then) in ctx.originals.items():
            tensors[n] = x.detach() if version(x) == then else tensors[n]
        scan = _with_tensors(ctx.scan, tensors)
        given = {n: x for n, x in enumerate(gradients) if x is not None}
        keys = list(scan.tensors)
        wanted = [n for n, key in enumerate(keys) if ctx.sources.get(key, set()) & given.keys()]
        seeds = Seeds(list(tensors[len(keys) :]), list(given.values()), list(given), wanted)
        found = dict(zip(wanted, scan_backward(scan, seeds) if wanted else [], strict=True))
        return None, None, *map(found.get, range(len(keys)))
