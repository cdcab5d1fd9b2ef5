"""What all recurrent mixers share: their forward, and the checks that the stock layer is known."""

import inspect
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from safeops._backend import Backend
from safeops._compat import is_dtensor, is_plain
from safeops.cache import StateCache
from safeops.hf.context import take_cache
from safeops.hf.mixers import CacheRequest
from safeops.hf.packing import Packing, first_given, layer_samples
from safeops.hf.recurrent.past import NoCache, OwnCache, Past, StockCache
from safeops.hf.subclass import CACHE_ARGUMENTS, Mixin, adapt, by_name, is_adapted, stock_class

FUSED_PARTS = ("RMSNormGated", "ForgetGate")  # how the names end of the classes that we may bypass


@dataclass(frozen=True)
class RecurrentKind(ABC):
    """One class of transformers' layers, and how we compute it. It is a `MixerKind`.

    Attributes:
        packing: How the model around the layer takes packed samples.
        rules: The stock forward mentions one of these names, depending on the release.
        parts: The submodules and weights that `mix` uses.
        conv: Which of those is the convolution, whose weights we read without calling it.
    """

    layer_class: str
    packing: Packing = field(default_factory=Packing)

    rules: ClassVar[tuple[str, ...]]
    parts: ClassVar[tuple[str, ...]]
    conv: ClassVar[str | None] = "conv1d"

    @abstractmethod
    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        """What the stock forward returns."""

    @abstractmethod
    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        """A `StateCache`'s value heads, key_dim and value_dim."""

    def parts_of(self, layer: Any) -> set[str]:
        return {*self.parts, *filter(None, [self.conv])}

    def open_cache(self, layer: Any, cache: Any, fresh: NoCache) -> StockCache:
        return StockCache.open(layer, cache, fresh)

    def recognizes(self, module: nn.Module) -> bool:
        return any(cls.__name__ == self.layer_class for cls in type(module).__mro__)

    def refusal(self, layer: Any) -> str:
        """Why our forward can't stand in for this layer's, or "" if it can."""
        name, stock = self.layer_class, cast(Any, stock_class(layer))
        if not stock.__module__.startswith("transformers.models.") or "forward" in vars(layer):
            return own_forward(layer)
        forward = inspect.unwrap(stock.forward, stop=_is_patch)
        mentioned = set(forward.__code__.co_names)
        if _is_patch(forward) or mentioned.isdisjoint(self.rules):
            return f"its {name} doesn't use {' or '.join(self.rules)}, as transformers' own does"
        if getattr(layer, "activation", "silu") not in ("silu", "swish"):
            return f"its convolution's activation is {layer.activation!r}, not 'silu'"
        # Another release of transformers may give the layer a part that our forward would skip.
        known = self.parts_of(layer)
        present = {x for x in known | mentioned if _is_part(getattr(layer, x, None))}
        if differing := present ^ known:
            return f"its {name} differs in {', '.join(sorted(differing))} from the one that we know"
        return ""

    def adapt(self, layer: Any, backend: Backend = "auto") -> None:
        adapt(layer, RecurrentMixin)
        layer.safeops_kind, layer.safeops_backend = self, backend

    def make_cache(self, layer: Any, request: CacheRequest) -> StateCache:
        conv_dim = conv_size = 0
        if self.conv is not None:
            conv_dim, _, conv_size = getattr(layer, self.conv).weight.shape
        return request.state_cache(*self.state_sizes(layer), conv_dim=conv_dim, conv_size=conv_size)


def _is_part(member: object) -> bool:
    return isinstance(member, (nn.Module, Tensor)) and not isinstance(member, nn.Identity)


def _is_patch(function: Any) -> bool:
    """Whether neither transformers nor its `kernels` library defined this function."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return not module.startswith(("transformers.", "kernels."))


def own_forward(module: nn.Module) -> str:
    return (
        f"its {type(module).__name__} is not transformers' own class, or has its own forward; call "
        "this before wrapping, sharding or offloading the model"
    )


def can_fuse(layer: Any, part: Any) -> bool:
    """Whether a norm or a gate is as transformers made it. A changed one must be called."""
    is_stock = any(is_plain(part, cls) for cls in layer.safeops_fused_classes)
    return is_stock and not any(is_dtensor(x) for x in part.parameters(recurse=False))


class RecurrentMixin(Mixin):
    """Replaces a recurrent layer's forward. It uses the layer's own weights and submodules."""

    safeops_kind: RecurrentKind
    safeops_backend: Backend
    safeops_modeling: ClassVar[Any]  # This is transformers' module that defines the layer.
    safeops_fused_classes: ClassVar[tuple[type, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_adapted(cls):
            cls.safeops_modeling = modeling = sys.modules[cls.__module__]
            found = [x for name, x in vars(modeling).items() if name.endswith(FUSED_PARTS)]
            cls.safeops_fused_classes = tuple(x for x in found if not _is_patch(x.forward))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, kind = by_name(self, args, kwargs), self.safeops_kind
        past, conv = _find_past(self, inputs), kind.conv and getattr(self, kind.conv)
        # Accelerate loads an offloaded weight when its module is called, and we never call this.
        if (offloading := getattr(conv, "_hf_hook", None)) is not None:
            offloading.pre_forward(conv)
        result = kind.mix(self, inputs["hidden_states"], past)
        if offloading is not None:
            offloading.post_forward(conv, ())
        return result


def _find_past(layer: Any, inputs: dict[str, Any]) -> Past:
    if (taken := take_cache(layer)) is not None:
        return OwnCache(*taken)
    fresh = NoCache(layer.safeops_backend, *layer_samples(inputs), inputs.get("cu_seq_lens_q"))
    cache = first_given(inputs, *CACHE_ARGUMENTS)
    return fresh if cache is None else layer.safeops_kind.open_cache(layer, cache, fresh)
