"""Mixers that keep their stock forward, but for the one method that looks at earlier tokens."""

from typing import Any, ClassVar

from torch import Tensor

from safeops.cache import CacheIndex
from safeops.hf.context import take_cache
from safeops.hf.subclass import adapt, stock_class


class PartKind:
    """With a `make_cache`, it is a `MixerKind`. Only a view is adapted so."""

    suffix: ClassVar[str]  # of the stock class's name
    mixin: ClassVar[type]

    def recognizes(self, module: Any) -> bool:
        return any(cls.__name__.endswith(self.suffix) for cls in type(module).__mro__)

    def refusal(self, module: Any) -> str:
        if stock_class(module).__module__.startswith(("transformers.models.", "torch.nn.")):
            return ""
        return f"its {type(module).__name__} is a subclass, whose effect is unknown"

    def adapt(self, module: Any) -> None:
        adapt(module, self.mixin)


def cache_of(module: Any) -> tuple[Any, CacheIndex | Tensor]:
    taken = take_cache(module)
    assert taken is not None
    return taken
