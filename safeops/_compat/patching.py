"""Replaces an attribute of torch's for the length of a `with` block, where torch offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    with ExitStack() as undo:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:  # it is inherited
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)
        yield


def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send calls of a function or method to `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    call.__wrapped__ = original  # type: ignore[attr-defined]
    return replaced(owner, name, call)
