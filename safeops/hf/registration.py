"""`register`: serves a user's own model, once we are seen to give its own logits."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from safeops._compat import modules_in_training, set_training
from safeops.cache import CacheIndex
from safeops.hf import support
from safeops.hf.decoder import Decoder
from safeops.hf.head import body_of
from safeops.hf.models import REFUSED, REGISTERED, ModelSpec, find_spec, registry_key
from safeops.hf.parts import text_config
from safeops.hf.subclass import is_stock
from safeops.hf.unwrap import unwrap

TOLERANCE = 1e-4  # of a token's logits, relative to their norm
LENGTH, STEPS = 16, 4  # of the short sequences, and of decoding

Comparison = tuple[str, Tensor, Tensor]  # a case, our logits and the model's


def register(model: Any, spec: ModelSpec | None = None) -> None:
    """From now on, serve every model of this one's class and `model_type`, in this process.

    It first compares a `Decoder` with the model's own logits: in a padded prefill, in decoding, in
    a packed batch, and past its longest window. If they differ, it raises NotImplementedError,
    which says where, and nothing is registered.

    Args:
        model: In float32. A small one with random weights will do, if its config uses every
            feature that the real one's does.
        spec: What it leaves at the default comes from its text model's family, if we know that.
    """
    if not isinstance(spec, ModelSpec | None):
        raise TypeError(f"spec must be a ModelSpec or None, got {type(spec).__name__}.")
    model, autocast, _ = unwrap(model)
    support.check_type(model)
    if (dtype := autocast or model.dtype) not in (torch.float32, torch.float64):
        raise ValueError(
            f"register needs the model in float32, since the rounding of {dtype} would hide a "
            "fault. Pass a small one of the same class; the real one is then served in any dtype."
        )
    config = text_config(model)
    reason = REFUSED.get(model.config.model_type) or REFUSED.get(config.model_type)
    if is_stock(model) and reason:
        support.refuse(model, "register", reason)

    before, training = dict(REGISTERED), modules_in_training(model)
    try:
        set_training(training, False)
        spec = REGISTERED[registry_key(model)] = _completed(spec, find_spec(config))
        support.check_model(model, "register")
        REGISTERED[registry_key(body_of(model))] = spec
        with torch.no_grad():
            for comparison in _compare(model):
                _check(model, *comparison)
    except BaseException:
        REGISTERED.clear()
        REGISTERED.update(before)
        raise
    finally:
        set_training(training, True)


def _completed(spec: ModelSpec | None, family: ModelSpec | None) -> ModelSpec:
    """A family's spec covers lengths that the check never reaches, so none of it may be lost."""
    default = ModelSpec()
    given = {name: x for name, x in vars(spec or default).items() if x != getattr(default, name)}
    return replace(family or default, **given)


def _check(model: Any, case: str, ours: Tensor, own: Tensor) -> None:
    if ours.shape != own.shape:
        reason = f"{case} gives logits of {list(ours.shape)}, and its own are {list(own.shape)}"
        support.refuse(model, "register", reason)
    errors = (ours - own).norm(dim=-1) / own.norm(dim=-1).clamp(min=torch.finfo(own.dtype).tiny)
    if not (worst := errors.max()) <= TOLERANCE:
        support.refuse(
            model,
            "register",
            f"in {case}, a token's logits differ from its own by {worst:.1e} of their norm, where "
            f"we allow {TOLERANCE:.0e}. Only its attention interface may mix tokens, and only "
            "position_ids may say where they are",
        )


def _compare(model: Any) -> Iterator[Comparison]:
    reading = support.read_model(model, 1, None, "register")
    limits = [limit for limit, _ in support.length_limits(model, reading)]
    window = max(site.reach.size or 0 for site in reading.sites)
    longest = min([window + LENGTH, reading.steady_length or window + LENGTH, *limits])
    if longest < LENGTH:
        raise ValueError(f"register needs a model that takes {LENGTH} tokens, got {longest}.")
    generator, vocab = torch.Generator("cpu").manual_seed(0), text_config(model).vocab_size
    ids = torch.randint(vocab, (2, longest), generator=generator, device="cpu").to(model.device)
    decoder = Decoder(model, 2, longest)
    yield from _short_sequences(model, decoder, ids[:, :LENGTH])
    if longest > LENGTH:
        yield _long_sequence(model, decoder, ids[:1], f"decoding past its window of {window}")


def _short_sequences(model: Any, decoder: Decoder, ids: Tensor) -> Iterator[Comparison]:
    own = torch.cat([model(input_ids=row[None], use_cache=False).logits for row in ids])
    rows, places = ids.new_tensor([[0], [1]]), torch.arange(LENGTH, device=ids.device)

    def feed(case: str, positions: Tensor) -> Comparison:
        expected = own[rows, positions].masked_fill(positions[..., None] < 0, 0)
        return case, decoder(ids[rows, positions], positions), expected

    yield feed("a prefill", places[: LENGTH - STEPS].expand(2, -1))
    yield feed("a padded prefill", positions := places[: LENGTH - STEPS] - 3 * rows)
    for step in range(1, STEPS + 1):
        yield feed("decoding", positions[:, -1:] + step)
    cut = LENGTH - STEPS
    positions, owners = (
        torch.cat([places[:cut], places]),
        (torch.arange(cut + LENGTH) >= cut).to(ids),
    )
    index = CacheIndex(positions[None], cu_seqlens=ids.new_tensor([0, cut, cut + LENGTH]))
    yield "a packed batch", decoder(ids[owners, positions][None], index)[0], own[owners, positions]


def _long_sequence(model: Any, decoder: Decoder, ids: Tensor, case: str) -> Comparison:
    takes_count = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": STEPS + 1} if takes_count else {}
    own = model(input_ids=ids, use_cache=False, **options).logits[:, -STEPS - 1 :]
    places = torch.arange(ids.shape[1], device=ids.device).split(
        [ids.shape[1] - STEPS, *[1] * STEPS]
    )
    return case, torch.cat([decoder(ids[:, x], x, last_only=True) for x in places], 1), own
