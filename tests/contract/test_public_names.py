"""The public names and signatures are those in public_names.txt. Programs rely on each line.

After adding a name or an argument with a default, run this file as a script to write it again.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

from safeops.diagnostics import cli
from safeops_bench import cli as bench_cli

PINNED = Path(__file__).with_name("public_names.txt")
MODULES = ["", ".nn", ".hf", ".fla", ".diagnostics", ".distributed"]


def is_ours(x):
    return getattr(x, "__module__", "").startswith("safeops")


def signature(function):
    """Annotations are left out: they print differently on each version of Python and torch."""
    found = inspect.signature(function)
    parameters = [x.replace(annotation=x.empty) for x in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe_class(path, cls):
    if issubclass(cls, BaseException):
        yield f"{path}: {cls.__base__.__name__}"
        return
    members = {k: x for base in cls.__mro__[::-1] if is_ours(base) for k, x in vars(base).items()}
    if "__members__" in dir(cls):
        yield f"{path}: {', '.join(f'{x.name}={x.value}' for x in cls)}"
        return
    yield path + signature(cls.__new__ if issubclass(cls, tuple) else cls.__init__)
    for name, member in sorted(members.items()):
        if name.startswith("_") or (dataclasses.is_dataclass(cls) and not callable(member)):
            continue
        if isinstance(member, property):
            yield f"{path}.{name}"
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            yield f"{path}.{name}{signature(getattr(cls, name))}"


def describe_flags(parser):
    flags = [flag for action in parser._actions for flag in action.option_strings]
    yield f"{parser.prog}: {' '.join(flags[2:])}"
    for action in parser._actions:
        for command in action.choices.values() if isinstance(action.choices, dict) else []:
            yield from describe_flags(command)


def describe():
    for module in (import_module(f"safeops{suffix}") for suffix in MODULES):
        for name in sorted(module.__all__):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from describe_class(path, value)
            else:
                yield path + (signature(value) if callable(value) else "")
    for command in (cli, bench_cli):
        yield from describe_flags(command.build_parser())


def test_nothing_public_has_changed():
    assert list(describe()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
