"""`scan` and `while_loop`: their argument checks, and the Python loops that they run in eager."""

from __future__ import annotations  # or dynamo would trace nested functions' annotations

import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from safeops._backend import Backend, check_backend
from safeops._checks import check_flag, check_size
from safeops._compat.frames import skipped, untraced
from safeops._compat.loops import dynamo_fell_back, in_one_graph, transforms
from safeops.loops import compiled, fused
from safeops.loops.pytrees import Leaves, Structure, copies, shape_text

Carry = TypeVar("Carry")


def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    unroll: int = 1,
    backend: Backend = "auto",
) -> tuple[Carry, Any]:
    """Run `carry, y = fn(carry, x)` for each slice x of `xs`. Return the last carry and the ys.

    Args:
        fn: A pure function. The carry keeps its structure, shapes and dtypes.
        init: The first carry. Like `xs` and y, it is a pytree of tensors and Nones.
        xs: Its tensors have one length along `dim`, which may be 0.
        dim: The axis along which `xs` is sliced and the ys are stacked.
        reverse: Whether to start from the last slice. Each y still lands in its x's place.
        unroll: How many steps an iteration of the compiled loop runs, where it isn't fused.
        backend: "triton" fuses the loop into kernels, or says why it can't. "auto" does so where
            it can, under torch.compile on CUDA. "torch" never does.

    >>> scan(lambda total, x: (total + x, total), torch.tensor(0), torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    _check_callable("fn", fn)
    check_size("unroll", unroll)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}.")
    check_flag("reverse", reverse)
    check_backend(backend)
    dim, unroll = operator.index(dim), operator.index(unroll)  # torch.compile specializes on them
    carry_tree, x_tree = Structure("init", init), Structure("xs", xs)
    first, sequences = carry_tree.flatten(init), _steps_first(x_tree, xs, dim)

    def step(carry: Leaves, x: Leaves) -> tuple[Leaves, Any]:
        result = fn(carry_tree.unflatten(carry), x_tree.unflatten(x))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"fn must return a pair (carry, y), got {_type_text(result)}. "
                "With nothing to stack, return (carry, None)."
            )
        return carry_tree.flatten_like("fn's carry", result[0], "init", carry), result[1]

    if sequences[0].shape[0] == 0:
        last, ys, y_tree = _empty_scan(step, first, sequences)
    elif backend == "triton":
        _check_transforms("scan")
        last, ys, y_tree = fused.require_scan(step, first, sequences, dim, reverse)
    elif torch.compiler.is_compiling():
        _check_transforms("scan", allowed=("vmap",))
        found = None
        if backend == "auto" and _fuses_on(sequences[0].device) and not transforms():
            found = fused.try_scan(step, first, sequences, dim, reverse, backend)
        if not isinstance(found, tuple):
            found = in_one_graph(partial(compiled.scan, step, first, sequences, reverse, unroll))
        last, ys, y_tree = found
    else:
        last, ys, y_tree = _python_scan(step, first, sequences, reverse)
        _warn_if_compiled("scan")
    for path, y in zip(y_tree.tensor_paths, ys, strict=True):
        if not -y.ndim <= dim < y.ndim:
            raise ValueError(
                f"dim must be from {-y.ndim} to {y.ndim - 1} to stack fn's y{path}, which is "
                f"{shape_text(y.shape[1:])}, got {dim}. Add axes to it with unsqueeze()."
            )
    ys = [y.movedim(0, dim).contiguous() for y in ys]
    return carry_tree.unflatten(last), y_tree.unflatten(ys)


def while_loop(
    cond: Callable[..., Tensor | bool], body: Callable[..., tuple[Any, ...]], init: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Run `carry = body(*carry)` while `cond(*carry)` holds. Return the last carry.

    Args:
        cond: A pure function that returns a bool tensor with no axes.
        body: A pure function. The carry keeps its structure, shapes and dtypes.
        init: The first carry: a tuple of tensors, or of pytrees of them.

    >>> while_loop(lambda x: x < 100, lambda x: (2 * x,), (torch.tensor(3),))
    (tensor(192),)
    """
    _check_callable("cond", cond)
    _check_callable("body", body)
    if not isinstance(init, tuple):
        raise TypeError(f"init must be a tuple, got {_type_text(init)}. For one tensor pass (x,).")
    tree = Structure("init", init)
    first = tree.flatten(init)
    if not first:
        raise ValueError("init must hold a tensor, got none. Carry what cond depends on.")

    def predicate(carry: Leaves) -> Tensor:
        return _as_predicate(cond(*tree.unflatten(carry)))

    def step(carry: Leaves) -> Leaves:
        result = body(*tree.unflatten(carry))
        if not isinstance(result, (tuple, list)):
            raise TypeError(
                f"body must return a tuple like init, got {_type_text(result)}. "
                "For one tensor return (x,)."
            )
        return tree.flatten_like("body's carry", result, "init", carry)

    if torch.compiler.is_compiling():
        _check_transforms("while_loop")
        last = in_one_graph(partial(compiled.while_loop, predicate, step, first))
    else:
        last = _python_while_loop(predicate, step, first)
        _warn_if_compiled("while_loop")
    carry: tuple[Any, ...] = tree.unflatten(last)
    return carry


def _fuses_on(device: torch.device) -> bool:
    return device.type == "cuda"


# Having given up on the caller, dynamo would otherwise start again here and unroll the loop.
@untraced
def _python_scan(
    step: compiled.Step, carry: Leaves, xs: Leaves, reverse: bool
) -> tuple[Leaves, Leaves, Structure]:
    slices = list(zip(*(x.unbind() for x in xs), strict=True))
    order = slice(None, None, -1 if reverse else 1)
    first, *rest = slices[order]
    carry, y = step(carry, list(first))
    tree = Structure("fn's y", y)
    ys = [tree.flatten(y)]
    for x in rest:
        carry, y = step(carry, list(x))
        ys.append(tree.flatten_like("fn's y", y, "the first y", ys[0]))
    stacks = [torch.stack(column) for column in zip(*ys[order], strict=True)]
    return copies(carry), stacks, tree


def _empty_scan(step: compiled.Step, carry: Leaves, xs: Leaves) -> tuple[Leaves, Leaves, Structure]:
    """Run one step on zeros, since only that shows the structure and shapes of the empty ys."""
    _, y = step(copies(carry), [x.new_zeros(x.shape[1:]) for x in xs])
    tree = Structure("fn's y", y)
    return copies(carry), [leaf.new_empty(0, *leaf.shape) for leaf in tree.flatten(y)], tree


@untraced
def _python_while_loop(
    predicate: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], carry: Leaves
) -> Leaves:
    while predicate(carry):
        carry = step(carry)
    return copies(carry)


@skipped
def _warn_if_compiled(name: str) -> None:
    if dynamo_fell_back():
        warnings.warn(
            f"{name} ran as a Python loop, because torch.compile gave up on it. "
            "Compile with fullgraph=True to see why.",
            stacklevel=3,
        )


def _steps_first(tree: Structure, xs: Any, dim: int) -> Leaves:
    """The tensors of xs, with `dim` moved to the front."""
    tensors, paths = tree.flatten(xs), tree.tensor_paths
    if not tensors:
        raise ValueError("xs must hold a tensor, got none. For n steps pass torch.arange(n).")
    for path, x in zip(paths, tensors, strict=True):
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(
                f"dim must be an axis of xs{path}, which is {shape_text(x.shape)}, got {dim}. "
                "Pass the axis that counts the steps."
            )
        if x.shape[dim] != tensors[0].shape[dim]:
            raise ValueError(
                f"xs{path} must be as long along dim {dim} as xs{paths[0]}, which is "
                f"{shape_text(tensors[0].shape)}, got {shape_text(x.shape)}. "
                "Slice or pad them to one length."
            )
    return [x.movedim(dim, 0) for x in tensors]


def _as_predicate(flag: object) -> Tensor:
    if isinstance(flag, (bool, torch.SymBool)):
        return torch.scalar_tensor(flag, dtype=torch.bool, device="cpu")  # type: ignore[arg-type]
    if not isinstance(flag, Tensor):
        raise TypeError(f"cond must return a bool tensor, got {type(flag).__name__}.")
    if flag.dtype != torch.bool:
        raise TypeError(
            f"cond must return a bool tensor, got {flag.dtype}. Compare it, as in x != 0."
        )
    if flag.ndim != 0:
        raise ValueError(
            f"cond must return a tensor with no axes, got {shape_text(flag.shape)}. "
            "Reduce it with .any() or .all()."
        )
    return flag


def _check_transforms(name: str, allowed: tuple[str, ...] = ()) -> None:
    for transform in transforms():
        if transform not in allowed:
            raise NotImplementedError(
                f"Under torch.func's {transform}, {name} runs only as a Python loop. "
                "Call it uncompiled, with the default backend, or use torch.autograd.grad."
            )


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be callable, got {type(function).__name__}.")


def _type_text(x: object) -> str:
    name = type(x).__name__
    return f"a {name} of {len(x)}" if isinstance(x, (tuple, list)) else name
