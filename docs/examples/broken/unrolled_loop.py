"""A loop over tokens that would compile for hours. Run it only under safeops-check."""

import torch

OPEN, CLOSE = 1, 2


@torch.compile(fullgraph=True)
def inside_quotes(tokens):
    inside, labels = torch.zeros_like(tokens[:, 0]), []
    for token in tokens.unbind(1):  # the fault: the graph gets a copy of the body for each token
        inside = torch.where(token == OPEN, 1, inside)
        inside = torch.where(token == CLOSE, 0, inside)
        labels.append(inside)
    return torch.stack(labels, 1)


labels = inside_quotes(torch.randint(10, (8, 1024)))
