"""`ModelSpec`: all that sets one model family apart from another."""

from dataclasses import dataclass
from typing import Any, Literal

from safeops._compat.wrappers import bare_module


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
    gated_delta: Any = None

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
