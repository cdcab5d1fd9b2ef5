"""The model families that we serve, and all that sets one apart from another.

To add a family, add its `model_type` to `MODELS`. The tests then compare it with transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeops._compat.wrappers import bare_module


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


@dataclass(frozen=True)
class ModelSpec:
    """How a family differs from Llama, which the defaults describe.

    Attributes:
        sliding: The layers to which the model's masks apply `config.sliding_window`.
        caps_logits: It applies `config.final_logit_softcapping`.
        learned_positions: It has position embeddings, and no rotary ones.
        layers: The base model's attribute that holds the decoder layers.
        runs_extra_layers: It runs those past `config.num_hidden_layers` too.
        attention: A decoder layer's attribute that holds its softmax attention.
        kv_heads: The config's attribute that counts the key-value heads.
        generate_limit: The config's attribute for a length past which `generate` drops its cache.
        gated_delta: For a hybrid, the layers that stand in place of some of its attention layers.
    """

    sliding: Literal["none", "all", "by_layer_type"] = "none"
    caps_logits: bool = False
    learned_positions: bool = False
    layers: str = "layers"
    runs_extra_layers: bool = False
    attention: str = "self_attn"
    kv_heads: str = "num_key_value_heads"
    generate_limit: str | None = None
    gated_delta: GatedDeltaSpec | None = None

    def is_gated_delta(self, layer: Any) -> bool:
        return self.gated_delta is not None and hasattr(layer, "linear_attn")

    def mixer_name(self, layer: Any) -> str:
        """A decoder layer's attribute that holds its token mixer: attention or the delta rule."""
        return "linear_attn" if self.is_gated_delta(layer) else self.attention

    def mixer(self, layer: Any) -> Any:
        return bare_module(getattr(layer, self.mixer_name(layer)))

    def decoder_layers(self, base_model: Any) -> list[Any]:
        """The decoder layers that the model runs."""
        layers = [bare_module(layer) for layer in getattr(base_model, self.layers)]
        return layers if self.runs_extra_layers else layers[: base_model.config.num_hidden_layers]

    def windows(self, base_model: Any) -> list[int | None]:
        """Each layer's sliding window, or None where it has none."""
        config, count = base_model.config, len(self.decoder_layers(base_model))
        if self.sliding == "by_layer_type":
            slides = [kind == "sliding_attention" for kind in config.layer_types[:count]]
        else:
            slides = [self.sliding == "all"] * count
        return [config.sliding_window if sliding else None for sliding in slides]


MODELS = {
    "llama": ModelSpec(),
    "gemma": ModelSpec(),
    "olmo2": ModelSpec(),
    "gpt2": ModelSpec(
        learned_positions=True,
        layers="h",
        runs_extra_layers=True,
        attention="attn",
        kv_heads="num_attention_heads",
    ),
    "mistral": ModelSpec(sliding="all"),
    "mixtral": ModelSpec(sliding="all"),
    "phi3": ModelSpec(sliding="all", generate_limit="original_max_position_embeddings"),
    "qwen3_moe": ModelSpec(sliding="all"),
    "qwen2": ModelSpec(sliding="by_layer_type"),
    "qwen3": ModelSpec(sliding="by_layer_type"),
    "gemma2": ModelSpec(sliding="by_layer_type", caps_logits=True),
    "gemma3_text": ModelSpec(sliding="by_layer_type", caps_logits=True),
    "olmo3": ModelSpec(sliding="by_layer_type"),
    "smollm3": ModelSpec(sliding="by_layer_type"),
    "gpt_oss": ModelSpec(sliding="by_layer_type"),
    "qwen3_5_text": ModelSpec(
        gated_delta=GatedDeltaSpec("qwen3_5", "Qwen3_5GatedDeltaNet", "Qwen3_5TextModel", QWEN3_5)
    ),
    "qwen3_5_moe_text": ModelSpec(
        gated_delta=GatedDeltaSpec(
            "qwen3_5_moe", "Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeTextModel", QWEN3_5
        )
    ),
    "qwen3_next": ModelSpec(
        gated_delta=GatedDeltaSpec(
            "qwen3_next", "Qwen3NextGatedDeltaNet", "Qwen3NextModel", QWEN3_NEXT
        )
    ),
    "olmo_hybrid": ModelSpec(
        gated_delta=GatedDeltaSpec(
            "olmo_hybrid", "OlmoHybridGatedDeltaNet", "OlmoHybridModel", OLMO_HYBRID
        )
    ),
}

# A gated-delta layer has no config, so its spec is found by the name of its class.
GATED_DELTA_LAYERS = {
    spec.gated_delta.layer_class: spec.gated_delta for spec in MODELS.values() if spec.gated_delta
}


def spec_of(model: Any) -> ModelSpec:
    return MODELS[model.config.model_type]
