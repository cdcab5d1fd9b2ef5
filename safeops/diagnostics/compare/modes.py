"""Two changes to how operators run, which tell a fault from what compiled code may do otherwise.

Compiled code rounds differently, and how far that carries depends on the graph and the data.
`Noise` shows how far. It also draws other random numbers, and `FixedDraws` evens that out.
"""

import pickle
import random
import re
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._compat.eager import OperatorMode, generator_state, is_builtin, name_of, written_by
from safeops.diagnostics.tensors import is_plain, pieces, plain_tensors

_PRODUCT = re.compile(r"mm_?$|attention|transformer|rnn")
_REDUCED = {"tf32": 2**-10, "bf16": 2**-7}  # what torch may round float32 operands to
# These only make, move or pick values, or give whole numbers, and so they add no rounding error.
_EXACT = re.compile(
    r"(new_)?(empty|zeros|ones|full)|scalar_tensor|lift_fresh|clone|cat|stack|repeat|flip|roll"
    r"|where|masked_fill|relu|threshold_backward|embedding$|index$|index_select|gather|tri[lu]$"
    r"|clamp|floor|ceil|round|trunc|sign$"
)


def rounding(dtype: torch.dtype) -> float:
    """The relative error of one operation. Wide types get more, for what they lose in long sums."""
    return torch.finfo(dtype).eps * (64 if dtype.itemsize > 2 else 1)


def _rounding_of(name: str, result: Tensor) -> float:
    """The same for one operator. If TF32 is allowed, only one of the two sides may be using it."""
    own = rounding(result.dtype)
    if result.dtype != torch.float32:
        return own
    backends: Any = torch.backends
    if "convolution" in name:
        setting = backends.cudnn.conv if result.is_cuda else backends.mkldnn.conv
    elif _PRODUCT.search(name):
        setting = backends.cuda.matmul if result.is_cuda else backends.mkldnn.matmul
    else:
        return own
    return max(own, _REDUCED.get(setting.fp32_precision, own))


class Noise(OperatorMode):
    """Disturbs each operator's results by `size` roundings, in both passes."""

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()
        self.size, self.seed = size, seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = op(*args, **kwargs), name_of(op)
        if op.is_view or (is_builtin(op) and _EXACT.match(name)):
            return result
        if "c10d" in op.namespace:  # a collective may still be writing its result
            return result
        given = {x.untyped_storage() for x in plain_tensors((args, kwargs))}
        rounded = [x for x in plain_tensors(result) if x.untyped_storage() not in given]
        if torch.Tag.pointwise in op.tags or name.startswith(("_foreach_", "_fused_")):
            rounded += plain_tensors(written_by(op, args))
        for x in rounded:
            self.disturb(x, name)
        return result

    def disturb(self, x: object, operator: str = "") -> None:
        if not (is_plain(x) and x.is_floating_point() and x.itemsize > 1):
            return
        if x.device not in self.generators:
            self.generators[x.device] = torch.Generator(x.device).manual_seed(self.seed)
        for piece in pieces(x.data):
            self._disturb(piece, operator)

    def _disturb(self, x: Tensor, operator: str) -> None:
        limits = torch.finfo(x.dtype)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        error = wide.abs() * _rounding_of(operator, x)
        if x.dtype == torch.float16:  # gradients often fall among its subnormal numbers
            error += limits.tiny * limits.eps
        error *= torch.empty_like(error).uniform_(-1, 1, generator=self.generators[x.device])
        noisy = wide + error.nan_to_num_(0, 0, 0).mul_(self.size)
        # A probability stays one. On a GPU, an operator that asserts so would end the program.
        noisy = noisy.clamp(-1, 1).where(wide.abs() <= 1, noisy)
        with suppress(RuntimeError):  # an expanded tensor can't be written to
            x.copy_(noisy)


class FixedDraws(OperatorMode):
    """Gives a random operator numbers that depend on neither its order nor its layout.

    A backward pass gets the forward's numbers only if it has put the generator back, as a
    checkpoint does. So one that draws afresh still shows.
    """

    def __init__(self, gpus: list[int]) -> None:
        super().__init__()
        self.gpus, self.is_backward = gpus, False
        self.draws: set[tuple[str, int]] = set()  # each distribution and size of the forward pass
        self.states: set[bytes] = set()  # of the generator, before each of those

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_builtin(op) and torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        generators = _generators(self.gpus)
        states = list(map(generator_state, generators))
        is_sampler = is_builtin(op) and not re.search("attention|rnn", name_of(op))
        with torch.random.fork_rng(self.gpus):
            # A checkpoint may put back only the generator that its operator uses.
            for generator, state in zip(generators, states, strict=True):
                generator.manual_seed(int(self.is_backward and state not in self.states))
            seeded = list(map(generator_state, generators))
            result = _sample(op, args, kwargs) if is_sampler else op(*args, **kwargs)
            used = [n for n, x in enumerate(generators) if generator_state(x) != seeded[n]]
        for n in used:
            torch.rand(1, device=generators[n].device)  # no two draws may start from one state
            if not self.is_backward:
                size = next((x.numel() for x in plain_tensors(result)), 0)
                self.draws.add((_distribution(name_of(op)), size))
                self.states.add(states[n])
        return result


def _sample(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Draw for contiguous copies, and give the results the layout that the operator would."""
    packed = tuple(
        x.clone(memory_format=torch.contiguous_format) if is_plain(x) else x for x in args
    )
    drawn = op(*packed, **kwargs), written_by(op, packed)
    result = op(*args, **kwargs)
    for x, values in zip(*map(plain_tensors, [(result, written_by(op, args)), drawn]), strict=True):
        x.copy_(values)
    return result


def _generators(gpus: list[int]) -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)]


def random_state(gpus: list[int], *, of_python: bool) -> object:
    """With `of_python`, that of Python's and numpy's generators too, which a custom op may use."""
    states = list(map(generator_state, _generators(gpus)))
    return (states, random.getstate(), pickle.dumps(np.random.get_state())) if of_python else states


def _distribution(name: str) -> str:
    """One name for the operators that turn a generator's bits into the same numbers."""
    name = re.sub(r"(_like|_functional|_)$", "", name)
    return {"native_dropout": "bernoulli", "randn": "normal", "rand": "uniform"}.get(name, name)
