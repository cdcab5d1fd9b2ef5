"""Every use of a private torch name is in this package."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree


def register_dataclass(cls: type[Any], serialized_name: str) -> None:
    """Make a dataclass a pytree whose structure names only the fields that aren't None.

    torch's own registration also records the fields that are None, so adding an optional field
    would make saved exports reject their inputs.
    """
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(value: Any) -> tuple[list[Any], list[str]]:
        present = [name for name in names if getattr(value, name) is not None]
        return [getattr(value, name) for name in present], present

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
        leaves, present = flatten(value)
        return list(zip(map(_pytree.GetAttrKey, present), leaves, strict=True)), present

    _pytree.register_pytree_node(
        cls,
        flatten,
        lambda leaves, present: cls(**dict(zip(present, leaves, strict=True))),
        serialized_type_name=serialized_name,
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.serialization.add_safe_globals([cls])  # a saved export holds its example inputs


def register_namedtuple(cls: type[NamedTuple], serialized_name: str) -> None:
    """Let torch.export.save name this type."""
    _pytree._register_namedtuple(cls, serialized_type_name=serialized_name)
    torch.serialization.add_safe_globals([cls])


_library = torch.library.Library("safeops", "FRAGMENT")
_DEVICE_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def skipped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep dynamo from compiling this function when it is called from a frame that dynamo skips."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hidden from dynamo, without the seconds that importing it would add to a first eager call."""
    hidden = torch._compile._disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments)

    return skipped(call)


def define_op(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None],
    differentiate: Callable[..., tuple[Tensor | None, ...]],
) -> Callable[..., Any]:
    """`torch.library.custom_op` and its registrations, for an op that mutates nothing.

    For an op with many arguments, torch's wrappers take longer than launching its kernels.
    `save(ctx, inputs, outputs)` gets all arguments, and `differentiate` returns one for each.
    """
    schema = torch.library.infer_schema(run, mutates_args=())
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    op: Callable[..., Any] = getattr(torch.ops.safeops, name).default
    defaults = [parameter.default for parameter in inspect.signature(run).parameters.values()]

    def below_autograd(keys: Any, *arguments: Any) -> Any:
        keys &= torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            if keys.highestPriorityTypeId() in _DEVICE_KEYS:  # no mode or subclass is listening
                return run(*arguments)
            return op.redispatch(keys, *arguments)  # type: ignore[attr-defined]

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, keys = arguments
        outputs = below_autograd(keys, *inputs)
        save(ctx, inputs, outputs)
        return outputs

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *differentiate(ctx, *gradients), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"safeops_{name}", (torch.autograd.Function,), methods)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            if torch._C._are_functorch_transforms_active():
                raise NotImplementedError(
                    f"torch.func can't differentiate {name}. Use torch.autograd.grad or backward."
                )
            # The dispatcher drops trailing arguments that have their default values.
            return function.apply(*arguments, *defaults[len(arguments) :], keys)
        return below_autograd(keys, *arguments)

    _library.impl(name, untraced(run), "CompositeExplicitAutograd")
    _library.impl(name, untraced(with_autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(f"safeops::{name}", fake, lib=_library)
    return op


def define_mutating_op(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str]
) -> Callable[..., Any]:
    """`torch.library.custom_op` without its wrappers, for an op that only gets detached tensors."""
    _library.define(
        name + torch.library.infer_schema(run, mutates_args=mutates),
        tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
    )
    places = [list(inspect.signature(run).parameters).index(name) for name in mutates]

    def call(*arguments: Any) -> Any:
        # So that autograd notices if it has saved one. Trailing defaults are dropped on the way.
        changed = [arguments[place] for place in places if place < len(arguments)]
        torch.autograd.graph.increment_version([x for x in changed if x is not None])
        return run(*arguments)

    _library.impl(name, untraced(call), "CompositeExplicitAutograd")
    torch.library.register_fake(f"safeops::{name}", fake, lib=_library)
    op: Callable[..., Any] = getattr(torch.ops.safeops, name).default
    return op


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def alias_module(module: nn.Module, **children: nn.Module) -> Any:
    """A second module object over the same weights, hooks and children, except those given."""
    alias = copy.copy(module)
    if children:
        alias._modules = module._modules | children
    return alias


def detach_buffers(alias: Any) -> Any:
    """Let an alias's buffers be replaced without replacing the original's."""
    alias._buffers = dict(alias._buffers)
    return alias


def is_dtensor(x: object) -> bool:
    """Without importing DTensor, which is slow. Dynamo would deny that x itself has the method."""
    return hasattr(type(x), "to_local")


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


class ModuleWithState(nn.Module):
    """Its buffers can be written in and out of inference mode, however it was moved or copied.

    Those in `exact_buffers` follow a move between devices, but no cast and no `to_empty`.
    """

    exact_buffers: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = {id(self._buffers[name]) for name in self.exact_buffers}

        def convert(x: Tensor) -> Tensor:
            if id(x) not in exact:
                return fn(x)
            device = fn(x.new_empty(0)).device
            return torch.zeros_like(x, device=device) if x.is_meta else x.to(device)

        with torch.inference_mode(False):
            nn.Module._apply(self, convert, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle can't load a float8 tensor, so it travels as bytes."""
        state: dict[str, Any] = nn.Module.__getstate__(self)
        fp8 = {
            name: x.view(torch.uint8)
            for name, x in self._buffers.items()
            if x is not None and x.dtype == torch.float8_e4m3fn
        }
        return state | {"_buffers": self._buffers | fp8, "_fp8": list(fp8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fp8 = state.pop("_fp8", [])
        nn.Module.__setstate__(self, state)
        with torch.inference_mode(False):
            for name, x in self._buffers.items():
                if x is not None:
                    x = x.clone() if x.is_inference() else x
                    self._buffers[name] = x.view(torch.float8_e4m3fn).detach() if name in fp8 else x


class ModuleWithTables(nn.Module):
    """The tensors named in `tables` follow a move between real devices, and nothing else.

    They aren't buffers, because loaders such as transformers' replace those with empty ones.
    """

    tables: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.inference_mode(False):
            for name in self.tables:
                table = getattr(self, name)
                if (device := fn(table[:0]).device).type != "meta":
                    setattr(self, name, table.to(device))
        nn.Module._apply(self, fn, recurse)
        return self
