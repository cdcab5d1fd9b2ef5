"""Reads what caches a model needs, by running one token through a view of it.

The attention interface shows each attention's sizes, and whether it shares another's keys and
values. The masks that transformers builds show the windows. What we don't know is refused.
Only shapes matter, so no hook sees that token, and the weights need not be at hand.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from safeops._backend import Backend
from safeops._compat import modules_in_training, set_training, stand_in
from safeops.hf.attention import Heads
from safeops.hf.context import Plan, Port, Slot, Use
from safeops.hf.masks import Reach, make_mask, reach_of
from safeops.hf.mixers import CacheMaker, CacheRequest, StockMixer
from safeops.hf.models import spec_of
from safeops.hf.parts import Path, along, walk
from safeops.hf.rotary import steady_length
from safeops.hf.subclass import stock_class
from safeops.hf.view import make_view

IMPLEMENTATION = "safeops_probe"
# We apply the first five. The others pass through a layer, and no attention function reads them.
KNOWN_ARGUMENTS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal"}
KNOWN_ARGUMENTS |= {"position_ids", "position_embeddings", "cache_position", "return_dict"}

Limit = tuple[int, str]  # a length past which we would differ from transformers, and why


class UnservableError(Exception):
    """Its message is the reason, as a clause."""


class Site(NamedTuple):
    """A mixer that needs a cache."""

    path: Path  # from the body
    maker: CacheMaker
    reach: Reach
    dtype: torch.dtype  # that it computes in

    def window(self, max_length: int) -> int | None:
        size, is_chunked = self.reach
        return None if is_chunked and size is not None and size >= max_length else size


@dataclass
class Reading:
    """What the probe found. It holds no part of the model."""

    sites: list[Site] = field(default_factory=list)
    plan: Plan = ()
    limits: list[Limit] = field(default_factory=list)
    steady_length: int | None = None  # Past it, rotary frequencies depend on a sequence's length.

    def change_within(self, max_length: int) -> int | None:
        """`steady_length`, if a sequence of this length can pass it."""
        return self.steady_length if (self.steady_length or max_length) < max_length else None

    def mixers(self, body: Any, max_length: int, backend: Backend) -> list[StockMixer]:
        place = body.get_input_embeddings().weight.device, backend
        return [
            StockMixer(along(body, x.path)[-1], x.maker, x.window(max_length), x.dtype, *place)
            for x in self.sites
        ]


_READINGS: "WeakKeyDictionary[Any, tuple[object, Reading]]" = WeakKeyDictionary()


def read(body: Any, autocast: torch.dtype | None) -> Reading:
    """A body is run again only after something other than its weights' values has changed."""
    modules = [(name, stock_class(x), _settings(x)) for name, x in body.named_modules()]
    weights = [(x.dtype, x.shape) for x in body.parameters()]
    state = spec_of(body), repr(vars(body.config)), modules, weights, autocast
    if (known := _READINGS.get(body)) is None or known[0] != state:
        known = _READINGS[body] = state, _Probe(body, autocast).run()
    return known[1]


def _settings(module: Any) -> dict[str, Any]:
    plain = {name: x for name, x in vars(module).items() if isinstance(x, (int, float, str))}
    return plain | {"training": False}


class _Probe(Port):
    def __init__(self, body: Any, autocast: torch.dtype | None) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface

        super().__init__()
        AttentionInterface.register(IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
        self._spec, self._autocast = spec_of(body), autocast
        weight = body.get_input_embeddings().weight
        body = stand_in(body, torch.device("cpu") if weight.is_meta else weight.device, {})
        self._weight = body.get_input_embeddings().weight
        self._view = make_view(body, self, IMPLEMENTATION)
        self._paths = {module: path for path, module in walk(self._view)}
        self._reading, self._callers = Reading(steady_length=steady_length(body)), set[Any]()
        self._uses: list[Use] | None = None  # of the layer that is running
        self._stored: list[tuple[Tensor, Tensor, Use]] = []

    def run(self) -> Reading:
        device, training = self._weight.device, modules_in_training(self._view)
        try:
            set_training(training, False)
            autocast = torch.autocast(device.type, self._autocast, self._autocast is not None)
            with torch.inference_mode(False), torch.no_grad(), autocast:
                zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
                self._view(input_ids=zero, position_ids=zero, use_cache=False)
        finally:
            set_training(training, True)
            self._stored.clear()
        if not self._reading.sites:
            raise UnservableError("none of its layers calls transformers' attention interface")
        return self._reading

    def call_layer(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._uses = uses = list[Use]()
        output = layer.safeops_stock_forward(*args, **kwargs)
        self._reading.plan, self._uses = (*self._reading.plan, tuple(uses)), None
        for path, module in walk(layer):
            mixes = self._spec.kind_of(module) or _is_self_attention(path, module)
            if mixes and self._callers.isdisjoint(x for _, x in walk(module)):
                raise UnservableError(
                    f"its {type(module).__name__} doesn't call transformers' attention interface, "
                    "or has a forward of its own, as under offloading"
                )
        return output

    def take(self, mixer: Any, mask: Any) -> Slot:
        kind, device = self._spec.kind_of(mixer), self._weight.device
        assert kind is not None
        dtype = self._autocast or self._weight.dtype
        self._add(mixer, kind, _reach_of(mask), dtype)
        request = CacheRequest(1, 1, dtype, device, "torch")
        return Slot(kind.make_cache(mixer, request), torch.zeros(1, 1, device=device).long())

    def attend(self, module: Any, k: Tensor, v: Tensor, mask: Any, given: dict[str, Any]) -> None:
        reach = _reach_of(mask)
        used = {name for name, x in given.items() if isinstance(x, Tensor) or x not in (None, 0)}
        if unknown := used - KNOWN_ARGUMENTS:
            raise UnservableError(f"its attention takes {', '.join(sorted(unknown))}")
        if given.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise UnservableError("its attention is not causal")
        if k.shape[2] != 1:
            raise UnservableError("its attention has keys besides those of its tokens")
        if reach.is_chunked and given.get("softcap"):
            raise UnservableError("its chunked attention has a soft cap")
        if (window := given.get("sliding_window")) and window != reach.size:
            what = f"its attention has a sliding window of {window} that its masks ignore"
            self._reading.limits.append((min(window, reach.size or window), what))
        for keys, values, use in self._stored:
            if keys is k and values is v and self._reading.sites[use.cache].reach == reach:
                self._use(module, use._replace(writes=False))
                return
        heads = Heads(k.shape[1], k.shape[3], v.shape[3], reach.is_chunked)
        self._stored.append((k, v, self._add(module, heads, reach, self._autocast or v.dtype)))

    def _add(self, mixer: Any, maker: CacheMaker, reach: Reach, dtype: torch.dtype) -> Use:
        self._use(mixer, use := Use(len(self._reading.sites), is_chunked=reach.is_chunked))
        self._reading.sites.append(Site(self._paths[mixer], maker, reach, dtype))
        return use

    def _use(self, mixer: Any, use: Use) -> None:
        if self._uses is None:
            raise UnservableError(f"its {type(mixer).__name__} runs outside its decoder layers")
        self._uses.append(use)
        self._callers.add(mixer)


def _is_self_attention(path: Path, module: Any) -> bool:
    is_cross = any("cross" in name or "encoder" in name for name in path)
    return type(module).__name__.endswith("Attention") and not is_cross


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **given: Any) -> Any:
    module.safeops_port.attend(module, k, v, attention_mask, given)
    return q.new_zeros(1, 1, q.shape[1], v.shape[3]), None


def _reach_of(mask: Any) -> Reach:
    if (reach := reach_of(mask)) is None:
        raise UnservableError("its attention is not causal, or has a mask or a bias of its own")
    return reach
