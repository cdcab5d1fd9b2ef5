"""The families with recurrent or convolution mixers."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops.hf.models.spec import ModelSpec


class Projections(NamedTuple):
    """What a gated-delta layer projects from its input. Each starts with `[batch, time]`."""

    qkv: Tensor  # q, k and v side by side, before the convolution
    gate: Tensor  # the output gate, before its activation
    beta_logit: Tensor
    dt: Tensor  # the time step, before its bias and softplus
    beta_limit: int = 1


@dataclass(frozen=True)
class GatedDeltaLayout:
    """The submodules of a gated-delta layer, and how to call its input projections."""

    project: Callable[[Any, Tensor], Projections]
    in_projs: tuple[str, ...]
    norm: str = "norm"
    out_proj: str = "out_proj"


def _project_qwen3_5(layer: Any, x: Tensor) -> Projections:
    return Projections(
        qkv=layer.in_proj_qkv(x),
        gate=layer.in_proj_z(x),
        beta_logit=layer.in_proj_b(x),
        dt=layer.in_proj_a(x),
    )


def _project_qwen3_next(layer: Any, x: Tensor) -> Projections:
    """Its two fused projections are ordered by key head."""
    qkvz, ba = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    q, k, v, gate, beta, dt = layer.fix_query_key_value_ordering(qkvz, ba)
    qkv = torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2)
    return Projections(qkv=qkv, gate=gate, beta_logit=beta, dt=dt)


def _project_olmo_hybrid(layer: Any, x: Tensor) -> Projections:
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 2)
    return Projections(
        qkv=qkv,
        gate=layer.g_proj(x),
        beta_logit=layer.b_proj(x),
        dt=layer.a_proj(x),
        beta_limit=2 if layer.allow_neg_eigval else 1,
    )


QWEN3_5 = GatedDeltaLayout(_project_qwen3_5, ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))
QWEN3_NEXT = GatedDeltaLayout(_project_qwen3_next, ("in_proj_qkvz", "in_proj_ba"))
OLMO_HYBRID = GatedDeltaLayout(
    _project_olmo_hybrid,
    ("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj"),
    norm="o_norm",
    out_proj="o_proj",
)


@dataclass(frozen=True)
class GatedDeltaSpec:
    """Where transformers defines a hybrid's gated-delta layer, and the base model that holds it."""

    package: str
    layer_class: str
    base_model_class: str
    layout: GatedDeltaLayout

    @property
    def norm_class(self) -> str:
        return self.layer_class.replace("GatedDeltaNet", "RMSNormGated")

    def modeling(self) -> Any:
        return import_module(f"transformers.models.{self.package}.modeling_{self.package}")


class GatedDeltaKind:
    def recognizes(self, module: Any) -> bool:
        return any(cls.__name__ in GATED_DELTA_LAYERS for cls in type(module).__mro__)

    def refusal(self, module: Any) -> str:
        return str(import_module("safeops.hf.gated_delta").unsupported_layer(module))

    def adapt(self, copy: Any) -> None:
        import_module("safeops.hf.gated_delta").adapt_layer(copy, "auto")

    def make_cache(self, module: Any, request: Any) -> Any:
        sizes = module.num_v_heads, module.head_k_dim, module.head_v_dim
        conv = {"conv_dim": module.conv_dim, "conv_size": module.conv_kernel_size}
        return request.state_cache(*sizes, **conv)


MODELS = dict.fromkeys(
    ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"],
    ModelSpec(mixers=(GatedDeltaKind(),)),
)

# A gated-delta layer has no config, so its spec is found by the name of its class.
GATED_DELTA_LAYERS = {
    spec.layer_class: spec
    for spec in (
        GatedDeltaSpec("qwen3_5", "Qwen3_5GatedDeltaNet", "Qwen3_5TextModel", QWEN3_5),
        GatedDeltaSpec("qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeTextModel", QWEN3_5),
        GatedDeltaSpec("qwen3_next", "Qwen3NextGatedDeltaNet", "Qwen3NextModel", QWEN3_NEXT),
        GatedDeltaSpec("olmo_hybrid", "OlmoHybridGatedDeltaNet", "OlmoHybridModel", OLMO_HYBRID),
    )
}
