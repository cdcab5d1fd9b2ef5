"""The same state machine as a TokenFSM, which is one operation whatever the length."""

import torch

from safeops import TokenFSM

OPEN, CLOSE = 1, 2


def step(inside, token):
    return 1 if token == OPEN else 0 if token == CLOSE else inside


machine = TokenFSM.from_step(step, start=0, tokens=[OPEN, CLOSE])
inside_quotes = torch.compile(machine, fullgraph=True)

labels = inside_quotes(torch.randint(10, (8, 1024)))
