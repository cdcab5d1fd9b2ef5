"""A model that an engine would record reads nothing on the host, which a replay would miss."""

import pytest

from safeops.engine.models import can_be_recorded
from tests.engine.stock import small_engine, some_prompts
from tests.hf.test_every_model import assert_greedy, refusal_of
from tests.hf.tiny import causal_types, tiny


@pytest.mark.slow
@pytest.mark.parametrize("model_type", causal_types())
def test_each_causal_type_replays_rightly(model_type, recordings):
    model, prompts = tiny(model_type), some_prompts()[:2]
    if refusal_of(model) or not can_be_recorded(model):
        pytest.skip("it is refused, or not recorded")
    assert_greedy(small_engine(model, compile=True), model, prompts)
    assert recordings
