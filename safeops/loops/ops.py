"""The ops that the compiled loops need. Dynamo takes an op as it is, without looking inside."""

from typing import Any

import torch
from torch import Tensor

from safeops.loops import gradients

_library = torch.library.Library("safeops", "FRAGMENT")


def _blocks(length: int, unroll: int, device: torch.device) -> Tensor:
    """The step at each place of `[iterations, unroll]`. Negative steps pad the first row."""
    return torch.arange(-(-length % unroll), length, device=device).view(-1, unroll)


def _fake_blocks(length: int, unroll: int, device: torch.device) -> Tensor:
    if isinstance(length, int):
        iterations = -(-length // unroll)
    else:
        # Given the formula, torch would recompile when it comes to 1.
        iterations = torch.library.get_ctx().new_dynamic_size(min=1)
    return torch.empty(iterations, unroll, dtype=torch.int64, device=device)


def _require_grad(x: Tensor) -> Tensor:
    """A copy that is a leaf of autograd, and whose gradient goes nowhere."""
    return x.detach().clone().requires_grad_()


class _KeepLayout(torch.autograd.Function):
    """The identity, with a gradient that has the input's strides."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.zeros_like(ctx.saved_tensors[0]) + gradient


class _Tie(torch.autograd.Function):
    """The first tensor. The others get gradients of zero, computed from its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(*others)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = (
            torch.zeros_like(x) + gradient.new_zeros((), dtype=x.dtype, device=x.device)
            for x in ctx.saved_tensors
        )
        return gradient, *zeros


@torch.library.custom_op("safeops::loop_clone", mutates_args=())
def _clone(x: Tensor) -> Tensor:
    """Inductor would drop a plain clone, even where a later write makes the copy matter."""
    return x.clone()


_clone.register_fake(torch.clone)
_clone.register_autograd(lambda _, gradient: gradient)


def _copy(x: Tensor) -> Any:
    with torch.enable_grad():  # it is made at the first use, and serves the later ones too
        return _clone(x)


def _keep_layout(x: Tensor) -> Any:
    with torch.enable_grad():  # likewise
        return _KeepLayout.apply(x)  # type: ignore[no-untyped-call]


def _tie(x: Tensor, others: list[Tensor]) -> Any:
    return _Tie.apply(x, *others)  # type: ignore[no-untyped-call]


_library.define("loop_blocks(SymInt length, int unroll, Device device) -> Tensor")
_library.impl("loop_blocks", _blocks, "CompositeExplicitAutograd")
torch.library.register_fake("safeops::loop_blocks", _fake_blocks, lib=_library)
_library.define("loop_require_grad(Tensor x) -> Tensor")
_library.impl("loop_require_grad", _require_grad, "CompositeImplicitAutograd")
_library.define("loop_copy(Tensor x) -> Tensor")
_library.impl("loop_copy", _copy, "CompositeImplicitAutograd")
_library.define("loop_keep_layout(Tensor(a) x) -> Tensor(a)")
_library.impl("loop_keep_layout", _keep_layout, "CompositeImplicitAutograd")
_library.define("loop_tie(Tensor(a) x, Tensor[] others) -> Tensor(a)")
_library.impl("loop_tie", _tie, "CompositeImplicitAutograd")
_library.define("loop_gate(Tensor[] outputs, Tensor[] marks) -> Tensor[]")
_library.impl("loop_gate", gradients.gate, "CompositeImplicitAutograd")
_library.define(
    "loop_prune(Tensor[] outputs, Tensor[] inputs, int[] reads, int carried) -> Tensor[]"
)
_library.impl("loop_prune", gradients.prune, "CompositeImplicitAutograd")

blocks = torch.ops.safeops.loop_blocks.default
clone = torch.ops.safeops.loop_clone.default
gate = torch.ops.safeops.loop_gate.default
prune = torch.ops.safeops.loop_prune.default
require_grad = torch.ops.safeops.loop_require_grad.default
tie = torch.ops.safeops.loop_tie.default
