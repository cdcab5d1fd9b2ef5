"""GLA, KDA and Mamba-2 in a model that an Engine serves."""

import pytest
import torch

from safeops import Engine
from safeops.nn import GatedDeltaNet, LinearAttention, Mamba2
from tests.helpers import DEVICE, assert_near


class Model(torch.nn.Module):
    vocab_size = 50

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50)
        layers = LinearAttention(32, 2, decay="channel"), GatedDeltaNet(32, 2, decay="channel")
        self.layers = torch.nn.ModuleList([*layers, Mamba2(32, 4, state_dim=16)])

    def mixers(self):
        return self.layers

    def hidden_states(self, tokens, caches, indices):
        x = self.embedding(tokens)
        for layer, cache, index in zip(self.layers, caches, indices, strict=True):
            x = x + layer(x, cache, index)
        return x

    def logits(self, hidden):
        return self.head(hidden)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
@torch.no_grad()
def test_logprobs_are_those_of_the_full_pass(compiled):
    model, prompts = Model().to(DEVICE), [[3, 4, 5] * 7, [6], [7, 8]]
    engine = Engine(model, max_batch_size=4, max_length=32, compile=compiled)
    completions = engine.generate(prompts, n=2, do_sample=True, max_new_tokens=5)
    for n, completion in enumerate(completions):
        tokens = torch.tensor([prompts[n // 2] + completion.tokens], device=DEVICE)
        logits = model.logits(model.hidden_states(tokens, [None] * 3, [None] * 3))
        expected = logits[0, -6:-1].log_softmax(1).gather(1, tokens[0, -5:, None])
        assert_near(torch.tensor(completion.logprobs), expected[:, 0])
