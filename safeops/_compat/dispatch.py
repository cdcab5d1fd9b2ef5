"""What our ops need to know of torch's dispatcher, and of the modes that a call runs under."""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_DEVICE_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)
_PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
_PLAIN_TYPES = {*_PLAIN_TENSORS, NoneType, bool, int, float, str}


def parse_schema(schema: str) -> Any:
    return torch._C.parse_schema(schema)


# Takes tensors that an op changes, so that autograd notices if it has saved one.
note_writes = torch._C._increment_version


def needs_gradient(values: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def _are_plain(values: Sequence[Any]) -> bool:
    if not _PLAIN_TYPES.issuperset(map(type, values)):
        flat = [item for x in values for item in (x if type(x) is list else [x])]
        if not _PLAIN_TYPES.issuperset(map(type, values := flat)):
            return False
    tensors = [x for x in values if type(x) in _PLAIN_TENSORS]
    # Batched gradients are of type Tensor too, but have no memory of their own.
    if not tensors or tensors[0].is_meta or not all(map(torch._C._has_storage, tensors)):
        return False
    # The memory of these two kinds doesn't hold their values until the dispatcher resolves them.
    return not any(map(Tensor.is_neg, tensors)) and not any(map(Tensor._is_zerotensor, tensors))


in_function_mode = torch._C._is_torch_function_mode_enabled


def _is_observed() -> bool:
    """Whether anything but a torch function mode wants to see the ops that run."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def dispatcher_is_idle(values: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing with these arguments but call the op's function."""
    return not _is_observed() and _are_plain(values) and not needs_gradient(values)


def plannable_modes() -> tuple[object, ...] | None:
    """The modes that a launch plan depends on, beyond `tensor_guard`'s. None if none can apply."""
    if not torch.cuda.is_initialized() or in_function_mode() or _is_observed():
        return None
    return torch.is_grad_enabled(), torch.get_autocast_dtype("cuda"), forward_ad._current_level


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's quick test for tensors of the same kinds, sizes and strides, in the same modes."""
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def current_stream(x: Tensor) -> int | None:
    """The stream on x's GPU, or None unless that is the current device."""
    if not x.is_cuda or (device := x.get_device()) != torch._C._cuda_getDevice():
        return None
    return torch._C._cuda_getCurrentRawStream(device)


def below_autograd(op: Any, run: Callable[..., Any], keys: Any, values: Sequence[object]) -> Any:
    """Go on from an op's autograd kernel, to `run` itself if no mode or subclass is listening."""
    keys &= torch._C._after_autograd_keyset
    with torch._C._AutoDispatchBelowAutograd():
        if keys.highestPriorityTypeId() in _DEVICE_KEYS:
            return run(*values)
        return op.redispatch(keys, *values)


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


def is_dtensor(x: object) -> bool:
    """Without importing DTensor, which is slow. Dynamo gets hasattr wrong on one."""
    return type(x).__name__ == "DTensor" and isinstance(x, Tensor)


def is_exporting() -> bool:
    """On torch 2.11, the public function is also true under torch.compile. 2.16 has no flag."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return bool(torch.compiler.is_exporting() if flag is None else flag)
