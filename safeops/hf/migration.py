"""Opens the models that safeops 0.1.0 pickled, and adapts them as today's are.

That release changed attributes and layers of a model, and not its class. While pickle builds one
of those, the model that owns it exists but is still empty. It gets its subclass then, and that
class's `__setstate__` receives the old attributes.
"""

import gc
from typing import Any

from safeops.hf.subclass import adapt


def being_unpickled(cls: type) -> list[Any]:
    """The instances that await their state. Nothing in a pickle leads from a part to its owner."""
    return [x for x in gc.get_objects() if issubclass(type(x), cls) and not vars(x)]


class Route:
    """Was a base model's `forward`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from safeops.hf.routing import RoutedBody  # it imports transformers

        self.config_class = state["body"].config_class
        adapt(state["body"], RoutedBody)


class MaskMaker:
    """Was a model's `create_masks_for_generate`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from transformers import GenerationMixin

        from safeops.hf.routing import RoutedModel

        self.original = state["original"]
        for model in being_unpickled(GenerationMixin):
            if getattr(type(model), "config_class", None) is state["route"].config_class:
                adapt(model, RoutedModel)
