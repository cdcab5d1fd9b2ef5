"""What the diagnostics need of eager mode: the autograd engine, and a view of each operator."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def next_sequence_number() -> int:
    """Autograd numbers each thread's nodes in the order in which they are made."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that autograd knows x to be a view of."""
    return x._base


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def backward_is_whole() -> bool:
    """Whether it computes every gradient, and not only those of some chosen tensors."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_is_traced() -> bool:
    """Whether compiled autograd is on. It would trace our hooks, and its graphs are dynamo's."""
    dynamo, autograd = map(import_module, ("torch._dynamo", "torch._dynamo.compiled_autograd"))
    return bool(dynamo.config.compiled_autograd or autograd.compiled_autograd_enabled)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide what runs here from the program's dispatch modes and its hooks on saved tensors.

    An activation checkpoint around a compiled call counts the tensors that are saved within it.
    """
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda x: x))
        yield


@contextmanager
def outside_function_modes() -> Iterator[None]:
    """Dynamo traces the program's torch function modes into the graph, so it runs without them."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def generator_state(generator: torch.Generator) -> bytes:
    with torch._C._DisableFuncTorch(), outside_function_modes(), _disable_current_modes():
        return generator.get_state().numpy().tobytes()


def is_builtin(op: Any) -> bool:
    return bool(op.namespace in ("aten", "prims"))


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def written_by(op: Any, args: tuple[Any, ...]) -> list[Any]:
    """The positional arguments that an operator declares that it writes to."""
    return [x for x, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]


def is_dropped_if_unused(op: Any) -> bool:
    """Whether an operator returns nothing, and declares neither a write nor any other effect."""
    overload = getattr(op, "default", op)
    schema = getattr(overload, "_schema", None)
    return (
        schema is not None
        and not (schema.returns or schema.is_mutable)
        and not import_module("torch._higher_order_ops.effects")._get_effect(overload)
        and not {op, overload} & fx.node._side_effectful_functions
    )


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


class OperatorMode(TorchDispatchMode):
    """Sends each operator that really runs to `run`, also those in the body of a loop."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS):
            return op(*args, **kwargs or {})  # as when an eager loop derives its backward step
        if not is_higher_order(op):
            return self.run(op, args, kwargs or {})
        return op(*map(self._within, args), **kwargs or {})

    def _within(self, body: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return call if isinstance(body, (fx.GraphModule, torch._ops.OpOverload)) else body

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # dynamo is off wherever these run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or dynamo skips for good any frame that it meets under this mode
