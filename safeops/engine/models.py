"""What the engine needs of a model, and how a transformers model gives it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from safeops._checks import check_size
from safeops._compat import alias_module, has_forward_hooks, is_dtensor
from safeops.cache import CacheIndex
from safeops.engine.requests import RotaryChange
from safeops.fused.projections import is_plain_linear
from safeops.hf import experts, support
from safeops.hf.context import ForwardContext, run_layer, run_view
from safeops.hf.head import CausalLMView, body_of
from safeops.hf.models import spec_of
from safeops.hf.parts import text_config
from safeops.hf.view import CHECKPOINTING_HOOK, OUTPUTS_HOOK

MEMBERS = ("vocab_size", "mixers", "hidden_states", "logits")
DEFAULT_MAX_LENGTH = 8192  # for a model that states none


class CausalLM(Protocol):
    """A user's own model is an `nn.Module` with these members."""

    vocab_size: int

    def mixers(self) -> Iterable[Any]:
        """Its `safeops.nn` layers. Each gets a cache and an index, in this order."""

    def hidden_states(
        self, tokens: Tensor, caches: Sequence[Any], indices: Sequence[CacheIndex]
    ) -> Tensor:
        """`[batch, time, dim]` for `[batch, time]` tokens."""

    def logits(self, hidden: Tensor) -> Tensor:
        """`[batch, time, vocab_size]` for some of those."""


class StockLM(CausalLMView):
    """A transformers model as a `CausalLM`."""

    def __init__(self, model: Any, max_length: int, autocast: torch.dtype | None) -> None:
        reading = support.read_model(model, max_length, autocast, "Engine")
        super().__init__(model, reading.plan, "Engine")
        self.vocab_size: int = text_config(model).vocab_size
        self._mixers = reading.mixers(body_of(model), max_length, "auto")
        self.compiled_layer: Callable[..., Any] | None = None  # It takes the tokens' shape first.
        steady = reading.change_within(max_length)
        self.rotary = None if steady is None else RotaryChange(steady, spec_of(model).recomputes)

    def mixers(self) -> Iterable[Any]:
        return self._mixers

    def hidden_states(
        self,
        tokens: Tensor,
        caches: Sequence[Any],
        indices: Sequence[CacheIndex],
        horizons: Tensor | None = None,
    ) -> Tensor:
        positions, compiled = indices[0].positions.clamp(min=0), self.compiled_layer
        lengths = None if horizons is None else torch.maximum(horizons, positions + 1)
        run = run_layer if compiled is None else partial(compiled, tokens.shape)
        context = ForwardContext(self._plan, caches, indices, lengths, run)
        outputs = run_view(self._body, context, {"input_ids": tokens, "position_ids": positions})
        hidden: Tensor = outputs.last_hidden_state
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def route_head(self, run: Callable[[Any, Tensor], Tensor]) -> None:
        """Have `run(layer, x)` stand in for the head's linear layer, if that is a plain one."""
        layer: Any = getattr(self._head_model, "lm_head", None)
        if is_plain_linear(layer):
            self._head_model.lm_head = routed = alias_module(layer)
            routed.forward = partial(run, layer)


def check_model(model: Any, max_length: int | None, autocast: torch.dtype | None) -> int:
    """Returns `max_length`, by default the most that the model is made for."""
    if max_length is not None:
        check_size("max_length", max_length, least=2, most=2**29)
    if not _is_stock(model):
        if missing := [name for name in MEMBERS if not hasattr(model, name)]:
            raise TypeError(
                f"model must be a transformers model, or have {', '.join(MEMBERS)}. "
                f"{type(model).__name__} lacks {', '.join(missing)}."
            )
        check_size("model.vocab_size", model.vocab_size)
        return int(max_length or DEFAULT_MAX_LENGTH)
    reading = support.read_model(model, max_length or 1, autocast, "Engine")
    stated = getattr(text_config(model), "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
    limits = [limit for limit, _ in support.length_limits(model, reading)]
    return int(max_length or min([stated, *limits]))


def _is_stock(model: Any) -> bool:
    return support.is_transformers_model(model) and not hasattr(model, "mixers")


def as_causal_lm(model: Any, max_length: int, autocast: torch.dtype | None) -> CausalLM:
    if any(map(is_dtensor, model.parameters())):
        raise NotImplementedError(
            "Engine needs all of a model's weights on each rank, but these are sharded. With "
            "FSDP2, call it inside `with safeops.distributed.unsharded(model):`."
        )
    causal_lm: CausalLM = StockLM(model, max_length, autocast) if _is_stock(model) else model
    return causal_lm


def rotary_change(model: CausalLM) -> RotaryChange | None:
    return model.rotary if isinstance(model, StockLM) else None


def can_be_recorded(model: Any) -> bool:
    """Whether replaying its kernels is known to do all that calling it does."""
    if _is_stock(model):
        needs_host = spec_of(model).needs_host
        if needs_host(model) if callable(needs_host) else needs_host:
            return False
        if any(map(experts.are_left_as_they_are, model.modules())):
            return False
    return not any(map(_needs_the_host, model.modules()))


def _needs_the_host(module: Any) -> bool:
    """A hook may do anything. Of PEFT's layers, one copies from the host and one syncs."""
    return (
        has_forward_hooks(module, but=(CHECKPOINTING_HOOK, OUTPUTS_HOOK))
        or type(module).__name__ == "TrainableTokensLayer"
        or vars(module).get("use_cayley_neumann") is False
    )
