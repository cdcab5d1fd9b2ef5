"""Checks the tokens and the scoring of a KVCache's call, and readies them for its ops."""

from torch import Tensor

from safeops._backend import autocast_dtype
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_local,
    check_scale,
    check_softcap,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import constant
from safeops.cache.no_backward import detached
from safeops_kernels.args import KVBuffers, NewKV, Query
from safeops_kernels.cache.formats import FP8


def _prepare(name: str, x: Tensor, keys: Tensor) -> Tensor:
    """q, k or v as the ops take it."""
    dtype, device = keys.dtype, keys.device
    if type(x) is Tensor and x.dtype == dtype != FP8 and x.device == device:  # the usual case
        return detached(x)
    check_tensor(name, x, FLOAT_DTYPES)
    check_local(name, x)
    check_device(name, x, "the cache", device)
    if dtype == FP8:
        return detached(x)
    if autocast_dtype(device) is None:  # under autocast the caller doesn't choose the dtypes
        check_tensor(name, x, [dtype])
    return detached(x).to(dtype)


def prepare_new(buffers: KVBuffers, new: NewKV) -> NewKV:
    k, (_, _, kv_heads, head_dim) = _prepare("k", new.k, buffers.keys), buffers.keys.shape
    if len(shape := k.shape) != 4 or shape[2] != kv_heads or shape[3] != head_dim:
        raise ValueError(
            f"k must be [batch, time, num_kv_heads={kv_heads}, head_dim={head_dim}], got "
            f"{list(k.shape)}. For [batch, heads, time, dim] pass k.transpose(1, 2)."
        )
    if buffers.values is None:
        if new.v is not None:
            raise ValueError(
                "v must be None for a latent cache, whose values are k[..., :value_dim]. "
                "For values of their own, make the cache without latent=True."
            )
        return NewKV(k)
    if new.v is None:
        raise TypeError("v must be a tensor, got None. Only a cache with latent=True takes None.")
    v, expected = _prepare("v", new.v, buffers.keys), (*shape[:3], buffers.values.shape[3])
    if v.shape != expected:
        raise ValueError(
            f"v must be {list(expected)}, like k but with the cache's value_dim, got "
            f"{list(v.shape)}."
        )
    return NewKV(k, v)


def prepare_query(buffers: KVBuffers, given: Query) -> Query:
    q, scale, softcap, sinks = given
    if scale is not None:
        check_scale(scale)
        scale = constant(scale)
    if softcap is not None:
        check_softcap(softcap)
        softcap = constant(softcap)
    refuse_forward_mode("KVCache")
    q = _prepare("q", q, buffers.keys)
    shape, (_, _, kv_heads, head_dim) = q.shape, buffers.keys.shape
    if len(shape) != 4 or shape[3] != head_dim or shape[2] % kv_heads != 0 or shape[2] == 0:
        raise ValueError(
            f"q must be [batch, time, heads, head_dim={head_dim}], with heads a multiple of "
            f"num_kv_heads={kv_heads}, got {list(shape)}. "
            "For [batch, heads, time, dim] pass q.transpose(1, 2)."
        )
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES)
        check_device("sinks", sinks, "the cache", buffers.keys.device)
        if sinks.shape != (shape[2],):
            raise ValueError(f"sinks must be [heads] = {[shape[2]]}, got {list(sinks.shape)}.")
        sinks = detached(sinks)
    return Query(q, scale, softcap, sinks)
