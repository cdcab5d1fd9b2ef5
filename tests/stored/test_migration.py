"""Imitations of old pickles open. test_stored.py opens real ones, which takes longer."""

import copy
import pickle
import sys
from contextlib import contextmanager
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from safeops._migration import MOVED_NAMES
from safeops.hf import make_cache
from tests.helpers import assert_near, tiny_model
from tests.hf.test_make_cache import one_prompt, tensor
from tests.hf.test_packing import ROWS, assert_apart, pack
from tests.hf.test_reuse import assert_stock, padded

pytestmark = pytest.mark.usefixtures("without_fla")


@contextmanager
def old_class(module, name, base=object):
    """A class whose instances pickle under an old name."""
    cls = type(name, (base,), {"__module__": module})
    with mock.patch.dict(vars(sys.modules[module]), {name: cls}):
        yield cls


@pytest.mark.parametrize("old", MOVED_NAMES)
def test_pickle_finds_each_moved_class(old):
    module, name = old.split(":")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is resolve_name(MOVED_NAMES[old])
    assert not hasattr(sys.modules[module], "another_name")


@torch.no_grad()
def test_a_model_and_a_cache_pickled_by_0_1_0_go_on():
    model = tiny_model()
    other = copy.deepcopy(model)
    cache = make_cache(other, 1, 32)
    text = assert_stock(other, one_prompt(), cache)
    cache._progress.change(cache._progress.cached._replace(tokens=None))
    with (
        old_class("safeops.hf.attention", "Route") as route_class,
        old_class("safeops.hf.generation", "MaskMaker") as masks_class,
    ):
        route, masks = route_class(), masks_class()
        route.body, masks.route, masks.original = model.model, route, None
        model.model.forward, model.create_masks_for_generate = route, masks
        saved = pickle.dumps(SimpleNamespace(model=model, cache=cache))

    for prompt in [*text[0].tolist(), 5], list(range(20, 34)):
        opened = pickle.loads(saved)
        assert_stock(opened.model, padded([prompt]), opened.cache)
    opened = pickle.loads(saved)
    logits = opened.model(text[:, -1:], past_key_values=opened.cache).logits
    assert_near(logits, other(text).logits[:, -1:])
    assert type(opened.model) is type(other)
    assert vars(opened.model).keys() == vars(copy.copy(other)).keys()
    assert vars(pickle.loads(saved).model.model).keys() == vars(copy.copy(other.model)).keys()


@torch.no_grad()
def test_a_hybrid_pickled_by_0_1_0_keeps_samples_apart():
    stock, batch = tiny_model("qwen3_5_text"), pack(ROWS, ["position_ids"])
    model, base = copy.deepcopy(stock), type(stock.model.layers[0].linear_attn)
    with old_class("safeops.hf.delta", base.__name__, base) as layer_class:
        for layer in model.model.layers[::2]:
            layer.linear_attn.__class__, layer.linear_attn.safeops_backend = layer_class, "auto"
        saved = pickle.dumps(model)
    opened = pickle.loads(saved)
    assert_apart(opened(**batch).logits, stock, batch, ROWS)
    assert_near(opened(tensor([[5, 6]])).logits, stock(tensor([[5, 6]])).logits)
