"""Compiles a model for steps of every size, and records steps as CUDA graphs."""

import gc
import warnings
from collections import UserDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from safeops._compat.compiling import (
    is_graph_break,
    mark_dynamic,
    own_cublas_workspace,
    sharing_graphs,
)
from safeops.engine.inputs import Arrays, Inputs, StepInputs
from safeops.engine.models import CausalLM, StockLM
from safeops.engine.projections import fuse_projections, run_linear
from safeops.hf.context import run_layer

Function = Callable[[Inputs], Sequence[Tensor]]
HiddenStates = Callable[..., Tensor]


def _run_model(model: CausalLM, *inputs: Any) -> Tensor:
    return model.hidden_states(*inputs)


def compile_model(model: CausalLM, *, on_kernels: bool) -> HiddenStates:
    """For a transformers model, we compile one decoder layer of each kind and reuse it."""
    if isinstance(model, StockLM):
        model.compiled_layer = _compile(run_layer, on_kernels)
        if on_kernels:
            model.route_head(run_linear)
        return model.hidden_states
    compiled = _compile(_run_model, on_kernels)
    return lambda tokens, *others: compiled(tokens.shape, model, tokens, *others)


def _compile(function: Any, on_kernels: bool) -> Callable[..., Any]:
    """It takes three graphs: for one token, for any larger batch, and for any packed length."""
    from safeops._compat.passes import with_pass

    # Combo kernels run independent small ops, such as the rotations of q and k, in one launch.
    options = with_pass(fuse_projections) | {"combo_kernels": True} if on_kernels else None
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options=options)

    def call(shape: torch.Size, *arguments: Any) -> Any:
        nonlocal compiled
        if shape.numel() > 1:
            _mark_varying(arguments, *shape)
        try:
            with sharing_graphs():
                return compiled(*arguments)
        except Exception as error:
            if compiled is function or not is_graph_break(error):
                raise
            # The pieces between graph breaks would compile again for every shape.
            cause = str(error).strip().splitlines()[0]
            warnings.warn(f"Engine runs this model's layers uncompiled: {cause}", stacklevel=1)
        return (compiled := function)(*arguments)

    return call


def _mark_varying(x: Any, batch: int, length: int) -> None:
    """Mark the axis that counts a step's tokens: its batch, or if it is packed, its length."""
    if isinstance(x, Tensor):
        # Gemma 3n stacks several streams before the batch.
        first = next((n for n in range(x.ndim) if x.shape[n : n + 2] == (batch, length)), None)
        if first is not None:
            mark_dynamic(x, first + (batch == 1))
        elif batch > 1 and x.shape[:1] == (batch,):
            mark_dynamic(x, 0)
    elif isinstance(x, UserDict):  # Layers share keys and values, `[batch, heads, time, dim]`.
        for shared in chain(*x.values()):
            mark_dynamic(shared, 0 if batch > 1 else 2)
    elif isinstance(x, (list, tuple)):
        for part in x:
            _mark_varying(part, batch, length)
    elif isinstance(x, dict) or is_dataclass(x):
        _mark_varying(list((x if isinstance(x, dict) else vars(x)).values()), batch, length)


class Graphs:
    """Functions of fixed buffers. On CUDA each is captured once, and from then on replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs: dict[Hashable, StepInputs] = {}
        self._captured: dict[Hashable, tuple[Callable[[], object], Sequence[Tensor]]] = {}
        self._capture = capturer(device)

    def record(self, key: Hashable, function: Function, idle: Arrays) -> None:
        """The function is run on `idle`, which must change nothing that matters."""
        inputs = self._inputs[key] = StepInputs(idle, self._device)
        if self._capture is None:
            function(inputs.tensors)
        else:
            self._captured[key] = self._capture(lambda: function(inputs.tensors))

    def run(self, key: Hashable, function: Function, arrays: Arrays) -> Sequence[Tensor]:
        """The next run may overwrite the results."""
        (inputs := self._inputs[key]).fill(arrays)
        if self._capture is None:
            return function(inputs.tensors)
        replay, outputs = self._captured[key]
        replay()
        return outputs


def capturer(device: torch.device) -> Callable[[Callable[[], Any]], tuple[Any, Any]] | None:
    """What warms a call up and captures it, to return its replay and its outputs."""
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(call: Callable[[], Any]) -> tuple[Any, Any]:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            call()
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing an old graph during a capture would spoil it.
        try:
            # If a capture fails, torch leaves its stream current, so we restore ours. Other
            # threads, such as NCCL's and a DataLoader's, may go on calling CUDA meanwhile.
            with (
                own_cublas_workspace(),
                torch.cuda.stream(stream),
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                outputs = call()
        except RuntimeError as error:
            error.add_note(
                "Engine was recording a CUDA graph. If the model reads a tensor on the host, or "
                "copies one from there, pass compile=False."
            )
            raise
        finally:
            if collects:
                gc.enable()
        return graph.replay, outputs

    return capture
