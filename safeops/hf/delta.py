"""Runs transformers' gated-delta layers on our ops, one model at a time.

Such a layer calls its rule and its convolution by their names in its module, where replacing them
would change every model. So the layer gets a subclass whose `forward` is the stock code, looking
those names up in a copy of the module's namespace.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from safeops._backend import Backend, check_backend
from safeops._conv import causal_conv
from safeops._varlen import positions_in
from safeops.hf.migration import being_unpickled
from safeops.hf.packing import NO_CACHE, PackedBody
from safeops.hf.subclass import adapt
from safeops.linear import linear_attention

Model = TypeVar("Model", bound=nn.Module)

LAYERS = {  # each class, and its model's package
    "Qwen3NextGatedDeltaNet": "qwen3_next",
    "Qwen3_5GatedDeltaNet": "qwen3_5",
    "Qwen3_5MoeGatedDeltaNet": "qwen3_5_moe",
    "OlmoHybridGatedDeltaNet": "olmo_hybrid",
}
BODIES = {  # the text model in each package
    "qwen3_next": "Qwen3NextModel",
    "qwen3_5": "Qwen3_5TextModel",
    "qwen3_5_moe": "Qwen3_5MoeTextModel",
    "olmo_hybrid": "OlmoHybridModel",
}
RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
CACHE_ARGUMENTS = ("cache_params", "cache")  # its name before and from transformers 5.27


def use_linear_attention(model: Model, *, backend: Backend = "auto") -> Model:
    """Have this model's gated-delta layers call `linear_attention`, and return the model.

    Every layer then keeps packed samples apart.
    Its weights, its `state_dict`, its caches and every other model stay as they were.
    """
    check_backend(backend)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}.")
    layers = [x for x in model.modules() if _stock_name(x) is not None]
    reasons = [obstacle(layer) for layer in layers]
    kinds = tuple({_body_class(name) for name in map(_stock_name, layers) if name})
    bodies = [x for x in model.modules() if isinstance(x, kinds)]
    reasons += [_wrapped(body) for body in bodies if "forward" in vars(body)]
    reasons = reasons or [f"it has no gated-delta layer of {', '.join(LAYERS.values())}"]
    if reason := next(filter(None, reasons), ""):
        raise NotImplementedError(
            f"use_linear_attention can't serve {type(model).__name__}: {reason}."
        )
    for layer in layers:
        convert(layer, backend)
    for body in bodies:
        adapt(body, PackedBody)
    return model


def _stock_name(layer: nn.Module) -> str | None:
    return next((cls.__name__ for cls in type(layer).__mro__ if cls.__name__ in LAYERS), None)


def _modeling(name: str) -> Any:
    return import_module(f"transformers.models.{LAYERS[name]}.modeling_{LAYERS[name]}")


@cache
def _stock_class(name: str) -> Any:
    return getattr(_modeling(name), name)


def _body_class(name: str) -> Any:
    return getattr(_modeling(name), BODIES[LAYERS[name]])


def _wrapped(module: nn.Module) -> str:
    return (
        f"its {type(module).__name__} is a subclass or has its own forward; call this before "
        "wrapping, sharding or offloading the model"
    )


def obstacle(layer: Any) -> str:
    if (name := _stock_name(layer)) is None:
        return f"{type(layer).__name__} is no gated-delta layer of transformers'"
    stock = _stock_class(name)
    if not set(RULES) <= set(inspect.unwrap(stock.forward).__code__.co_names):
        return f"its {name} doesn't call {' and '.join(RULES)}, as transformers' own does"
    if type(layer) not in (stock, _subclass(name)) or "forward" in vars(layer):
        return _wrapped(layer)
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation!r}, not 'silu'"
    return ""


def convert(layer: Any, backend: Backend) -> None:
    layer.__class__, layer.safeops_backend = _subclass(type(layer).__name__), backend
    layer.safeops_format = 2  # 0.1.0's layers have none


def __getattr__(name: str) -> type:
    """So that pickle finds the subclasses."""
    if name not in LAYERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _subclass(name)


@cache
def _subclass(name: str) -> type:
    stock = _stock_class(name)
    names = dict(inspect.unwrap(stock.forward).__globals__)
    del names["__name__"]  # or dynamo would guard on the module's entries, and not on these
    names |= dict.fromkeys(RULES, _rule)
    for convolution in {"causal_conv1d_fn", "causal_conv1d_forward"} & names.keys():
        names[convolution] = partial(_convolve, names[convolution])
    rebound = _rebind(stock.forward, names)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := kwargs.get("safeops_step")) is not None:
            step.served.append(self.layer_idx)
            kwargs["safeops_state"] = step.caches[self.layer_idx]
        _check_packing(args, kwargs)
        return rebound(self, *args, safeops_layer=self, **kwargs)

    def setstate(self: Any, state: dict[str, Any]) -> None:
        if "safeops_format" not in state:  # see migration.py
            for body in being_unpickled(_body_class(name)):
                adapt(body, PackedBody)
        stock.__setstate__(self, state | {"safeops_format": 2})

    members = {"forward": forward, "__setstate__": setstate, "__module__": __name__}
    return type(name, (stock,), members)


def _rebind(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy that has these globals, inside copies of its decorators' wrappers."""
    closure = function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        held = [cell.cell_contents for cell in closure]
        if not any(x is inner for x in held):
            raise NotImplementedError(f"safeops can't see through a decorator of {function}.")
        closure = tuple(CellType(_rebind(x, names) if x is inner else x) for x in held)
        names = function.__globals__
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _check_packing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if "tree_segment_parents" in kwargs:
        raise NotImplementedError(
            "use_linear_attention can't serve TRL's tree packing, whose samples share tokens. "
            "Train on the stock model."
        )
    if kwargs.get("cu_seq_lens_q") is None:
        if kwargs.get("seq_idx") is not None and "safeops_positions" not in kwargs:
            raise ValueError(
                "A layer on its own needs cu_seq_lens_q, got seq_idx alone. Pass that, or call "
                "use_linear_attention on the whole model."
            )
    elif any(x is not None for x in (*args[1:2], *(kwargs.get(x) for x in CACHE_ARGUMENTS))):
        raise ValueError(NO_CACHE)


def _convolve(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Ours where it must restart with each packed sequence, or go on from a `StateCache`."""
    layer, positions = kwargs.pop("safeops_layer"), kwargs.get("safeops_positions")
    x = (args[0] if isinstance(args[0], Tensor) else args[1]).transpose(1, 2)
    if positions is None and kwargs.get("cu_seq_lens_q") is not None:
        positions = positions_in(x.flatten(0, 1)[None], kwargs["cu_seq_lens_q"]).view(x.shape[:2])
    weight = layer.conv1d.weight.squeeze(1)
    if "safeops_state" in kwargs:
        y = kwargs["safeops_state"].convolve(x, weight, kwargs["safeops_step"].index)
    elif positions is None:
        return stock(*args, **kwargs)
    else:
        if "safeops_packed" in kwargs:
            stock(*args, **kwargs)  # to fill the cache
        x = x[:, -positions.shape[1] :]  # a cache pads a short x
        y = causal_conv(x, weight, positions=positions)
    y = y if layer.conv1d.bias is None else y + layer.conv1d.bias
    return silu(y).transpose(1, 2)


def _rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    safeops_layer: Any,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    options: dict[str, Any] = {"qk_l2norm": use_qk_l2norm_in_kernel}
    if "safeops_state" in others:
        index = others["safeops_step"].index
        return others["safeops_state"](q, k, v, index, log_decay=g, beta=beta, **options), None
    positions, packed = others.get("safeops_positions"), others.get("safeops_packed")
    if positions is not None:
        g = g.masked_fill(positions[:, :, None] == 0, -torch.inf)
    elif packed is not None:  # compiled, on a cache that was passed in: it can't raise
        g = g.masked_fill(packed[:, None, None], torch.nan)
    if initial_state is not None:
        options["initial_state"] = initial_state.to(torch.promote_types(q.dtype, torch.float32))
    options |= {"output_final_state": output_final_state, "cu_seqlens": cu_seqlens}
    shape = v.shape
    if cu_seqlens is not None:  # they run over the rows laid end to end
        q, k, v, g, beta = (x.flatten(0, 1)[None] for x in (q, k, v, g, beta))
    out, state = linear_attention(
        q, k, v, log_decay=g, beta=beta, backend=safeops_layer.safeops_backend, **options
    )
    if packed is not None and state is not None:  # nothing may go on from packed samples
        state = state.masked_fill(packed[:, None, None, None], torch.nan)
    return out.reshape(shape), state
