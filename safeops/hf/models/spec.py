"""`ModelSpec`: what we must be told of a model family, because running it doesn't show it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safeops.hf.mixers import MixerKind


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """How a family differs from Llama. Most need none of these.

    Its heads, windows and shared keys are read from the model, and its own code makes the logits.

    Attributes:
        layers: The name of its list of decoder layers, if that isn't `layers`, `h`, `blocks`,
            `layer` or `block`.
        learned_positions: It has no positions past `config.max_position_embeddings`.
        needs_host: Its forward reads tensors on the host, so that no CUDA graph can hold it. A
            function tells that from the model.
        recomputes: Its `generate` feeds a sequence anew once its rotary frequencies change.
        mixers: The kinds of its mixers that don't use transformers' attention interface.
        refusal: Given the text model's config, why it can't be served, or "".
        limit: Given that config, a length past which we would differ, and what happens there.
        adapt: Changes a view of the module that holds its layers. There only the mixers, the
            modules that have a `config` and their parents are copies, and may be changed.
    """

    layers: str | None = None
    learned_positions: bool = False
    needs_host: bool | Callable[[Any], bool] = False
    recomputes: bool = False
    mixers: tuple[MixerKind, ...] = ()
    refusal: Callable[[Any], str] | None = None
    limit: Callable[[Any], tuple[int, str]] | None = None
    adapt: Callable[[Any], None] | None = None

    def kind_of(self, module: Any) -> MixerKind | None:
        return next((kind for kind in self.mixers if kind.recognizes(module)), None)
