"""The registered ops. Each takes the whole buffers and indexes inside, so nothing is copied."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from safeops._backend import use_triton, without_autocast
from safeops.cache import masked, sliced
from safeops_kernels.limits import attention_obstacle


def _choose_path(kernel: str, keys: Tensor, backend: str) -> ModuleType:
    obstacle = attention_obstacle(keys.dtype, keys.shape[1], keys.shape[3])
    if use_triton(backend, keys.device, obstacle):
        return import_module(f"safeops_kernels.{kernel}")
    return masked if keys.is_cuda else sliced


def _check_interpreted_index(
    path: ModuleType, keys: Tensor, positions: Tensor, rows: Tensor | None
) -> None:
    """On the CPU a bad index raises, also when Triton's interpreter runs the kernels."""
    if path is not sliced and not keys.is_cuda:
        sliced.find_runs(keys, positions, rows)


@torch.library.custom_op("safeops::kv_write", mutates_args=("keys", "values", "fault"))
def write(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    backend: str,
) -> None:
    path = _choose_path("cache_write", keys, backend)
    _check_interpreted_index(path, keys, positions, rows)
    if k.numel() > 0:
        # A view of the cache, as when rows are reordered, must be read before any is written.
        buffers = keys.untyped_storage().data_ptr(), values.untyped_storage().data_ptr()
        k, v = (x.clone() if x.untyped_storage().data_ptr() in buffers else x for x in (k, v))
        path.write(keys, values, fault, k, v, positions, rows)


@torch.library.custom_op("safeops::kv_attend", mutates_args=("fault",))
def attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float | None,
    backend: str,
) -> Tensor:
    path = _choose_path("cache_attend", keys, backend)
    _check_interpreted_index(path, keys, positions, rows)
    if q.numel() == 0:
        return q.new_empty(q.shape)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    with without_autocast(q.device):
        out: Tensor = path.attend(keys, values, fault, q, positions, rows, scale)
    return out


@attend.register_fake
def _(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float | None,
    backend: str,
) -> Tensor:
    return q.new_empty(q.shape)


# An op that mutates can't have an autograd formula, and a formula that simply raised would raise
# while torch.compile traces it. So a second op ties the result to its inputs, and its formula
# calls a third, which traces like any gradient and raises only if it runs.


@torch.library.custom_op("safeops::inference_only", mutates_args=())
def _inference_only(out: Tensor, source: Tensor) -> Tensor:
    return out.clone()


@_inference_only.register_fake
def _(out: Tensor, source: Tensor) -> Tensor:
    return out.clone()


@torch.library.custom_op("safeops::refuse_backward", mutates_args=())
def _refuse_backward(d_out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        "KVCache is for inference: it keeps no autograd history, so there is no backward through "
        "attend. Train on whole sequences with scaled_dot_product_attention."
    )


@_refuse_backward.register_fake
def _(d_out: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return d_out.new_empty(shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.source = list(inputs[1].shape), inputs[1].dtype


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    return d_out, _refuse_backward(d_out, *ctx.source)


_inference_only.register_autograd(_differentiate, setup_context=_save)


def refuse_gradients(out: Tensor, *sources: Tensor) -> Tensor:
    """`out`, such that a backward pass towards any of `sources` raises."""
    for source in sources:
        if source.requires_grad and torch.is_grad_enabled():
            out = _inference_only(out, source)
    return out
