"""Multi-head latent attention (MLA), as in DeepSeek V2, on a latent `KVCache`.

Each head's key and value are linear in one latent c, which all heads share: k = [K c, k_rot] and
v = V c, where K and V are rows of `kv_b_proj`. So q·k = [Kᵀ q_nope, q_rot]·[c, k_rot], and the
output is V times a weighted mean of latents. With the weights absorbed so, only [c, k_rot] is kept.

The stock forward runs as it is. Its `expand_kv` does nothing, so c and k_rot reach our attention
function in the places of the keys and the values.
"""

import copy
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from safeops._compat import is_plain
from safeops.cache import KVCache
from safeops.hf.context import take_cache
from safeops.hf.mixers import CacheRequest
from safeops.hf.subclass import Mixin, adapt, by_name

IMPLEMENTATION = "safeops_latent"
NOT_LINEAR = (
    "kv_b_proj has been given a hook, or replaced, since the caches were made. They hold only "
    "latents, which needs it to be a plain Linear, with or without LoRA. Make the caches again."
)


class LatentMixin(Mixin):
    def expand_kv(self, latent: Tensor, k_rot: Tensor) -> tuple[Tensor, Tensor]:
        return latent, k_rot

    def safeops_stock_expand_kv(self, latent: Tensor, k_rot: Tensor) -> Any:
        return super().expand_kv(latent, k_rot)  # type: ignore[misc]


class SparseMixin(LatentMixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """transformers 5.17 slices the mask for the indexer, where a view has none."""
        given = by_name(self, args, kwargs)
        given["attention_mask"] = given["hidden_states"].new_empty(0, 1, 0, 0)
        return super().forward(**given)  # type: ignore[misc]


class NoIndexer(nn.Module):
    """Sparse attention picks `index_topk` keys for each query. Up to that length, it picks all."""

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        return hidden_states.new_zeros(*hidden_states.shape[:2], 1, dtype=torch.int32)


class LatentKind:
    """The `MixerKind` of transformers' latent attention layers."""

    def recognizes(self, module: Any) -> bool:
        return hasattr(module, "kv_b_proj")

    def refusal(self, module: Any) -> str:
        owner = getattr(getattr(module, "expand_kv", None), "__module__", "")
        if not owner.startswith("transformers.models."):
            return f"its {type(module).__name__} doesn't expand its latents by a stock expand_kv"
        return ""

    def adapt(self, module: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(IMPLEMENTATION, _attend)
        module.config = copy.deepcopy(module.config)
        module.config._attn_implementation = IMPLEMENTATION
        if getattr(module, "indexer", None) is None:
            adapt(module, LatentMixin)
        else:
            adapt(module, SparseMixin)
            vars(module)["indexer"] = NoIndexer()  # Its children may be shared with the original.

    def make_cache(self, module: Any, request: CacheRequest) -> KVCache:
        """What can't be absorbed is run on each new token, and its result is kept."""
        rank, rotary = module.kv_lora_rank, module.qk_rope_head_dim
        if _is_linear(module.kv_b_proj):
            return request.kv_cache(1, rank + rotary, value_dim=rank, latent=True)
        head_dim = module.qk_nope_head_dim + rotary
        return request.kv_cache(module.num_heads, head_dim, value_dim=module.v_head_dim)


LATENT = LatentKind()


def _is_bare_linear(module: Any) -> bool:
    """A weight that wraps other tensors is quantised or sharded."""
    is_linear = is_plain(module, nn.Linear) and module.bias is None
    return is_linear and not hasattr(module.weight, "__tensor_flatten__")


def _is_linear(module: Any) -> bool:
    """Whether it is known to be a linear map, and to do nothing else."""
    cls = type(module)
    if (cls.__module__, cls.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return _is_bare_linear(module)
    parts = module.base_layer, *module.lora_A.values(), *module.lora_B.values()
    return is_plain(module, cls) and not module.lora_variant and all(map(_is_bare_linear, parts))


def _weight_of(projection: Any, latent: Tensor) -> Tensor:
    """As it is now. LoRA decides for itself which adapters apply, so it is run on an identity."""
    if not _is_linear(projection):
        raise NotImplementedError(NOT_LINEAR)
    if type(projection) is nn.Linear:
        return projection.weight
    identity = torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)
    transposed: Tensor = projection(identity)
    return transposed.T


def _attend(
    module: Any,
    query: Tensor,
    latent: Tensor,
    k_rot: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Its tensors are `[batch, heads, time, ·]`, and its result `[batch, time, heads, ·]`."""
    # See `NoIndexer`. In transformers 5.17, GLM-5 Next passes its choice only as a mask.
    is_sparse = indices is not None or hasattr(module, "build_attention_mask_from_topk")
    taken = take_cache(module, None if is_sparse else attention_mask)
    assert taken is not None
    (cache, index), q = taken, query.transpose(1, 2)
    if not cache.latent:
        k, v = (x.transpose(1, 2) for x in module.safeops_stock_expand_kv(latent, k_rot))
        return cache(q, k, v, index, scale=scaling, sinks=s_aux), None

    weight = rearrange(_weight_of(module.kv_b_proj, latent), "(h d) c -> h d c", h=q.shape[2])
    nope = module.qk_nope_head_dim
    absorbed = torch.einsum("bthd,hdc->bthc", q[..., :nope], weight[:, :nope])
    q, k = torch.cat([absorbed, q[..., nope:]], 3), torch.cat([latent, k_rot], 3).transpose(1, 2)
    mean = cache(q, k, None, index, scale=scaling, sinks=s_aux)
    return torch.einsum("bthc,hdc->bthd", mean, weight[:, nope:]), None
