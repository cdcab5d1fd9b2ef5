"""The one way to register an op.

The compiler sees an op as one node whose shapes and writes are declared, so it can't unroll it,
reorder its insides or bake a value into it.

Saved programs name an op's arguments, so its schema is flat and only grows at the end. Its
function takes named records instead, whose fields are matched to the schema by name:

    @define_op("attend(Tensor q, str backend, float? scale=None) -> Tensor", fake=...)
    def attend(query: Query, backend: str) -> Tensor: ...

The function must not depend on a field that the schema lacks.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor

from safeops import _plans
from safeops._compat import dispatch
from safeops._compat.frames import skipped, untraced

P = ParamSpec("P")
R = TypeVar("R")
Backward = Callable[..., Mapping[str, Tensor | None]]

_library = torch.library.Library("safeops", "FRAGMENT")
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]


class _Binding:
    """Converts between a function's parameters and its schema's flat arguments."""

    def __init__(self, function: Callable[..., Any], schema: Any) -> None:
        hints = get_type_hints(function)
        self.parameters = list(inspect.signature(function).parameters)
        # For each parameter, its NamedTuple class or None.
        self.records = [hints[x] if hasattr(hints[x], "_fields") else None for x in self.parameters]
        self.names = [argument.name for argument in schema.arguments]
        self.defaults = [argument.default_value for argument in schema.arguments]
        fields = [
            field
            for name, record in zip(self.parameters, self.records, strict=True)
            for field in (record._fields if record else [name])
        ]
        self.order = [fields.index(name) for name in self.names]

    def complete(self, values: Sequence[Any]) -> list[Any]:
        """The dispatcher drops trailing arguments that have their default values."""
        return [*values, *self.defaults[len(values) :]]

    def unflatten(self, values: Sequence[Any]) -> list[Any]:
        named = dict(zip(self.names, self.complete(values), strict=True))
        return [
            record(**{x: named[x] for x in record._fields if x in named}) if record else named[name]
            for name, record in zip(self.parameters, self.records, strict=True)
        ]


def define_op(
    schema: str,
    *,
    fake: Callable[..., Any] | None,
    setup_context: Callable[..., None] | None = None,
    backward: Backward | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as `torch.ops.safeops.<name>`.

    A plain eager call of the result goes straight to the function, since the dispatcher takes
    longer than launching the kernels does.

    Args:
        fake: Takes the function's parameters, and allocates its results. With None, torch traces
            through the function instead, and differentiates what it finds.
        setup_context: `(ctx, results, *parameters)`, which saves what `backward` needs.
        backward: `(ctx, *gradients)`, which returns gradients by their names in the schema.
            Without one, the op must be given only tensors that need no gradient.
    """
    parsed = dispatch.parse_schema(schema)
    name = parsed.name
    written = [i for i, x in enumerate(parsed.arguments) if x.alias_info and x.alias_info.is_write]

    def register(function: Callable[P, R]) -> Callable[P, R]:
        binding = _Binding(function, parsed)
        parameters, order = tuple(binding.parameters), tuple(binding.order)
        written_fields = [order[i] for i in written]
        are_records = tuple(record is not None for record in binding.records)

        untyped: Callable[..., R] = function

        def run(*values: Any) -> R:
            complete = binding.complete(values)
            dispatch.note_writes([complete[i] for i in written if complete[i] is not None])
            return untyped(*binding.unflatten(complete))

        _library.define(schema, tags=_TAGS if fake else [])
        op = getattr(torch.ops.safeops, name).default
        if fake is None:
            _library.impl(name, run, "CompositeImplicitAutograd")
        else:
            _library.impl(name, untraced(run), "CompositeExplicitAutograd")
            torch.library.register_fake(op, lambda *x: fake(*binding.unflatten(x)), lib=_library)
        if backward is not None:
            _register_autograd(name, op, run, binding, setup_context, backward)

        @wraps(function, updated=())
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            given: Any = args
            if kwargs:
                given = [*args, *[kwargs[x] for x in parameters[len(args) :]]]
            fields: list[Any] = []
            for argument, is_record in zip(given, are_records, strict=True):
                fields.extend(argument if is_record else (argument,))
            if (
                torch.compiler.is_compiling()
                or (dispatch.in_function_mode() and not _plans.is_recording())
                or not dispatch.dispatcher_is_idle(fields)
            ):
                result: R = op(*[fields[i] for i in order])
                return result
            if written:
                _plans.note_writes([fields[i] for i in written_fields if fields[i] is not None])
            return untyped(*given)

        # Dynamo inlines it into a graph, but must never compile it or the back ends on their own.
        return skipped(call, recursive=True)

    return register


def _register_autograd(
    name: str,
    op: Any,
    run: Callable[..., Any],
    binding: _Binding,
    setup_context: Callable[..., None] | None,
    backward: Backward,
) -> None:
    """`torch.library.register_autograd`, whose wrappers cost more than our kernels' launches."""

    def forward(ctx: Any, keys: Any, *values: Any) -> Any:
        results = dispatch.below_autograd(op, run, keys, values)
        if setup_context is not None:
            setup_context(ctx, results, *binding.unflatten(values))
        return results

    def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(backward(ctx, *gradients).get, binding.names)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(f"safeops_{name}", (torch.autograd.Function,), methods)

    def with_autograd(keys: Any, *values: Any) -> Any:
        if not dispatch.needs_gradient(values):
            return dispatch.below_autograd(op, run, keys, values)
        if dispatch.in_func_transform():
            raise NotImplementedError(
                f"torch.func can't differentiate {name}. Use torch.autograd.grad or backward."
            )
        return function.apply(keys, *binding.complete(values))

    _library.impl(name, untraced(with_autograd), "Autograd", with_keyset=True)


def save_records(ctx: Any, *records: Any) -> None:
    """`ctx.save_for_backward` for NamedTuples, whose other fields are kept as they are."""
    ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for r in records for x in r])
    ctx.records = [r._make(None if isinstance(x, Tensor) else x for x in r) for r in records]


def saved_records(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [r._make(x if (t := next(tensors)) is None else t for x in r) for r in ctx.records]


def no_second_derivative(block: str) -> Backward:
    """The `backward` of an op that is itself a backward pass."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"{block} has no second derivative.")

    return refuse
