"""What reaches inside an nn.Module: its hooks, children and buffers, and how `.to()` moves them."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from safeops._compat.dispatch import is_dtensor, is_exporting
from safeops._compat.intercept import (
    is_ddp_listing_buffers,
    is_export_taking_buffers,
    is_left_out_of_export,
)
from safeops._compat.wrappers import bare_module, read_forward


def has_forward_hooks(module: nn.Module, but: Container[str] = ()) -> bool:
    """Hooks with the names in `but` don't count."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(getattr(hook, "__name__", "") not in but for hook in hooks)


def is_plain(module: nn.Module, cls: type | None) -> bool:
    """Whether calling the module would run `cls.forward` and nothing else."""
    every = nn.modules.module
    return type(module) is cls and not (
        "forward" in vars(module)
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def alias_module(module: nn.Module, **children: nn.Module) -> Any:
    """A second module object over the same weights, hooks and children, except those given."""
    cls: Any = type(module)
    if cls.__bases__[0].__name__ == "FSDPModule":  # Its constructor makes the original class.
        cls = cls.__bases__[1]
    alias = object.__new__(cls)
    vars(alias).update(module.__getstate__())
    if children:
        alias._modules = module._modules | children
    return alias


def without_hook(module: nn.Module, name: str) -> nn.Module:
    """The module, or if it has a forward hook of this name, an alias that lacks it."""
    hooks = module._forward_hooks
    kept = OrderedDict((key, x) for key, x in hooks.items() if getattr(x, "__name__", "") != name)
    if len(kept) == len(hooks):
        return module
    alias: nn.Module = alias_module(module)
    alias._forward_hooks = kept
    return alias


def stand_in(module: nn.Module, device: torch.device, done: dict[int, Any]) -> Any:
    """It computes the same shapes as the module, but runs no hook and needs no other rank.

    Zeros on the device, which take no memory, replace weights that are sharded or on `meta`.
    Whatever needs no change is the module's own. `done` keeps shared modules shared.
    """

    def zeros_for(tensors: dict[str, Any]) -> dict[str, Tensor]:
        return {
            name: torch.zeros((), dtype=x.dtype, device=device).expand(x.shape)
            for name, x in tensors.items()
            if x is not None and (x.is_meta or is_dtensor(x))
        }

    if id(module := bare_module(module)) not in done:
        parts = {name: x for name, x in module._modules.items() if x is not None}
        new = {name: y for name, x in parts.items() if (y := stand_in(x, device, done)) is not x}
        weights, buffers = zeros_for(module._parameters), zeros_for(module._buffers)
        done[id(module)] = module
        if new or weights or buffers or has_forward_hooks(module):
            alias = done[id(module)] = alias_module(module, **new)
            alias._forward_hooks, alias._forward_pre_hooks = OrderedDict(), OrderedDict()
            if not read_forward(module).is_replaced:
                vars(alias).pop("forward", None)  # A wrapper there would call the original.
            alias._parameters = module._parameters | {
                name: nn.Parameter(x, requires_grad=False) for name, x in weights.items()
            }
            alias._buffers = module._buffers | buffers
    return done[id(module)]


def modules_in_training(root: nn.Module) -> list[nn.Module]:
    """It is several times quicker than a search of `root.modules()`."""
    found: list[Any] = [root]
    for module in found:
        if module is not None and module._modules:
            found.extend(module._modules.values())
    return [module for module in found if module is not None and module.training]


def set_training(modules: list[nn.Module], training: bool) -> None:
    """The flag alone, without any work that a module's own `train` does."""
    for module in modules:
        object.__setattr__(module, "training", training)


def detach_buffers(alias: Any) -> Any:
    """Let an alias's buffers be replaced without replacing the original's."""
    alias._buffers = dict(alias._buffers)
    return alias


class ModuleWithState(nn.Module):
    """Its buffers can be written in and out of inference mode, however it was moved or copied.

    Those in `exact_buffers` follow a move between devices, but no cast. `to_empty` empties none.
    """

    exact_buffers: tuple[str, ...] = ()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """transformers' loader assigns empty tensors to meta buffers. Counters must start at 0."""
        old = self._buffers.get(name) if name in self.exact_buffers else None
        if tensor is not None and old is not None and old.is_meta and not old.is_floating_point():
            with torch.inference_mode(False):
                tensor = torch.zeros_like(tensor)
        super().register_buffer(name, tensor, persistent)

    def _add_exact_buffer(self, name: str, make: Callable[[], Tensor | None]) -> None:
        with torch.inference_mode(False):
            self.register_buffer(name, make(), persistent=False)
        self.exact_buffers += (name,)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        emptying = getattr(fn, "__qualname__", "").startswith("Module.to_empty")
        names = self._buffers if emptying else self.exact_buffers
        exact = {id(self._buffers[name]) for name in names}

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


class ModuleWithPrivateState(ModuleWithState):
    """What its buffers hold stays in this process, and is never replaced by another's.

    torch has no hook for either case below, and buffers they must be, for export to mutate them.
    """

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """DistributedDataParallel would overwrite its buffers with rank 0's."""
        if not is_ddp_listing_buffers():
            yield from nn.Module.named_modules(self, *args, **kwargs)

    def _state_buffers(self) -> dict[str, Any]:
        """The buffers by name, for an op. It is quicker than reading them as attributes."""
        buffers = self._buffers
        if is_exporting() and self._is_constant_in_export(buffers["_fault"]):
            raise ValueError(
                f"A {type(self).__name__} must be part of the module that is exported, or the "
                "program would hold its contents. Keep caches in a torch.nn.ModuleList attribute."
            )
        return buffers

    def _is_constant_in_export(self, buffer: Tensor | None) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return is_left_out_of_export(id(self))
        return not is_fake(buffer)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """An exported program gets blank buffers of its own."""
            value = super().__getattr__(name)
            if is_export_taking_buffers() and isinstance(value, Tensor):
                with torch.inference_mode(False):
                    return torch.zeros_like(value)
            return value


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
