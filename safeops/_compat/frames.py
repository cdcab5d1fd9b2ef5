"""Keeps dynamo out of a function, without importing it."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def skipped(function: F, *, recursive: bool = False) -> F:
    """Keep dynamo from compiling this function when it is called from a frame that dynamo skips.

    With `recursive`, that goes for the functions that it calls too.
    """
    frames = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    skip = frames._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hidden from dynamo, without the seconds that importing it would add to a first eager call."""
    hidden = torch._compile._disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*arguments)

    return skipped(call)


def traced_as_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing dynamo and so Triton."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
