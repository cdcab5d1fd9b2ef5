"""Changes one transformers module's methods, by giving it a subclass of its class.

A wrapper set on the instance would stay bound to it, so a shallow copy would run the original.
"""

import inspect
from functools import cache
from types import FunctionType
from typing import Any, ClassVar

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "cache")  # transformers 5.27 has the last.


class Mixin:
    """A mixin holds the methods that go before the stock class's."""

    safeops_bases: ClassVar[tuple[type["Mixin"], type]]
    safeops_parameters: ClassVar[tuple[str, ...]]  # These are the stock forward's, after self.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass bears the stock class's name, so pickle can't find it by that."""
        if not is_adapted(type(self)):
            return super().__reduce_ex__(protocol)
        return blank, self.safeops_bases, self.__getstate__()


def adapt(module: Any, mixin: type) -> None:
    """Give this module a class that puts the mixin before its present class."""
    if not isinstance(module, mixin):
        stock: type = type(module)
        module.__class__ = _subclass(mixin, stock)


def is_adapted(cls: type) -> bool:
    """Whether `adapt` made this very class."""
    return "safeops_bases" in vars(cls)


def stock_class(module: Any) -> type:
    """The module's class, as it was before we or FSDP2 gave it a subclass."""
    mro = type(module).__mro__
    return next(x for x in mro if not (issubclass(x, Mixin) or x.__name__.startswith("FSDP")))


def is_stock(module: Any) -> bool:
    """Whether transformers defines its class, for one of its models."""
    return stock_class(module).__module__.startswith("transformers.models.")


def by_name(module: Mixin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of the module's forward, each under its name."""
    return dict(zip(module.safeops_parameters, args, strict=False)) | kwargs


def blank(mixin: type, stock: type) -> Any:
    """An empty adapted module. Pickles name this function and the mixins, so don't move them."""
    return object.__new__(_subclass(mixin, stock))


@cache
def _subclass(mixin: type, stock: Any) -> Any:
    # transformers looks a model's class up by its name and its module, and reads its signatures.
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["safeops_bases"] = mixin, stock
    members["safeops_parameters"] = tuple(inspect.signature(stock.forward).parameters)[1:]
    for name, method in vars(mixin).items():
        if isinstance(method, FunctionType) and inspect.isfunction(getattr(stock, name, None)):
            members[name] = _with_signature(method, getattr(stock, name))
    return type(stock.__name__, (mixin, stock), members)


def _with_signature(method: FunctionType, stock: Any) -> Any:
    """A copy of the method that shows the stock one's signature and docstring."""
    copy: Any = FunctionType(
        method.__code__, method.__globals__, None, method.__defaults__, method.__closure__
    )
    copy.__signature__, copy.__doc__ = inspect.signature(stock), stock.__doc__
    return copy
