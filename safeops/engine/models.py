"""What the engine needs of a model, and how a transformers model gives it."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from safeops._checks import check_size
from safeops._compat import has_forward_hooks, is_dtensor
from safeops.cache import CacheIndex
from safeops.hf import support
from safeops.hf.attention import ForwardContext, run_layer
from safeops.hf.mixers import stock_mixers
from safeops.hf.models import MODELS
from safeops.hf.view import CHECKPOINTING_HOOK, OUTPUTS_HOOK, CausalLMView, run_view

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

    def __init__(self, model: Any, autocast: torch.dtype | None) -> None:
        super().__init__(model, "Engine")
        self.vocab_size: int = model.config.vocab_size
        self._mixers = stock_mixers(model, autocast, "auto")
        self.run_layer: Callable[..., Any] = run_layer
        self.run_head: Callable[[Any, Tensor], Tensor] = operator.call

    def mixers(self) -> Iterable[Any]:
        return self._mixers

    def hidden_states(
        self, tokens: Tensor, caches: Sequence[Any], indices: Sequence[CacheIndex]
    ) -> Tensor:
        context, positions = ForwardContext(caches, indices, self.run_layer), indices[0].positions
        outputs = run_view(
            self._body, context, input_ids=tokens, position_ids=positions.clamp(min=0)
        )
        hidden: Tensor = outputs.last_hidden_state
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._capped(self.run_head(self.lm_head, hidden))


def check_model(model: Any, max_length: int | None) -> int:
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
    config = model.config
    if max_length is None and (spec := MODELS.get(config.model_type)):
        limits = [limit for limit, _ in support.length_limits(config, spec, generate=False)]
        max_length = min([config.max_position_embeddings, *limits])
    support.check_model(model, max_length := max_length or DEFAULT_MAX_LENGTH, "Engine")
    return int(max_length)


def _is_stock(model: Any) -> bool:
    return support.is_transformers_model(model) and not hasattr(model, "mixers")


def as_causal_lm(model: Any, autocast: torch.dtype | None) -> CausalLM:
    if any(map(is_dtensor, model.parameters())):
        raise NotImplementedError(
            "Engine needs all of a model's weights on each rank, but these are sharded. With "
            "FSDP2, call it inside `with safeops.distributed.unsharded(model):`."
        )
    causal_lm: CausalLM = StockLM(model, autocast) if _is_stock(model) else model
    return causal_lm


def can_be_recorded(model: Any) -> bool:
    """Whether replaying its kernels is known to do all that calling it does."""
    # Experts have shapes that depend on the data, or else copy their weights for each token.
    if _is_stock(model) and getattr(model.config, "num_experts_per_tok", None):
        return False
    return not any(map(_needs_the_host, model.modules()))


def _needs_the_host(module: Any) -> bool:
    """A hook may do anything. Of PEFT's layers, one copies from the host and one syncs."""
    return (
        has_forward_hooks(module, but=(CHECKPOINTING_HOOK, OUTPUTS_HOOK))
        or type(module).__name__ == "TrainableTokensLayer"
        or vars(module).get("use_cayley_neumann") is False
    )
