"""Where torch offers no hook, we replace one of its attributes, or look at who is calling."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from safeops._compat.frames import skipped

# DistributedDataParallel lists the buffers that it overwrites with rank 0's: once, and each step.
_BROADCASTS = (
    ("torch.distributed.utils", "_sync_module_states"),
    ("torch.nn.parallel.distributed", "_assign_modules_buffers"),
)
# torch.export takes the tensors that a program will hold.
_EXPORTS = (("torch.export._trace", "_move_non_persistent_buffers_to_tensor_constants"),)
_EXPORT_ROOTS = (("torch.export._trace", "_export_for_training"),)
# An exported program, or an AOTInductor package, flattens its arguments to match its `in_spec`.
_PROGRAMS = (
    ("torch.export._unlift", "_check_inputs_match"),
    ("torch.export.pt2_archive._package", "__call__"),
    ("torch.fx._pytree", "tree_flatten_spec"),
)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    with ExitStack() as undo:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:  # it is inherited
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)
        yield


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of a function or method to `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @skipped
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    return replaced(owner, name, call)


def _find(functions: Collection[tuple[str, str]]) -> FrameType | None:
    """The innermost running call of one of these (module, name) pairs."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in functions:
        frame = frame.f_back
    return frame


def is_ddp_listing_buffers() -> bool:
    if torch.compiler.is_dynamo_compiling() or not torch.distributed.is_available():
        return False
    return torch.distributed.is_initialized() and _find(_BROADCASTS) is not None


def is_export_taking_buffers() -> bool:
    """For a module's `__getattr__`. Any other read of a buffer costs a look at one frame."""
    if torch.compiler.is_dynamo_compiling():
        return False
    reader = sys._getframe(1).f_back
    return reader is not None and reader.f_code.co_name == "get_buffer" and bool(_find(_EXPORTS))


def is_left_out_of_export(module_id: int) -> bool:
    """Whether torch.export is tracing a module, of which the one with this id is no part."""
    frame = _find(_EXPORT_ROOTS)
    return frame is not None and all(id(x) != module_id for x in frame.f_locals["mod"].modules())


# Dynamo then calls it instead of tracing it. The public decorator would import dynamo.
is_left_out_of_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def expected_spec() -> object:
    """The structure of the arguments of the exported program that is being called, or None."""
    if torch.compiler.is_dynamo_compiling() or (frame := _find(_PROGRAMS)) is None:
        return None
    return frame.f_locals.get("in_spec", frame.f_locals.get("spec"))
