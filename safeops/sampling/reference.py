"""The distribution that `sample` draws from, for one row, as a plain loop in float64."""

from collections.abc import Sequence
from math import exp, fsum


def probabilities(
    logits: Sequence[float],
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> list[float]:
    largest = max(logits)
    if temperature == 0:
        return [float(token == logits.index(largest)) for token in range(len(logits))]
    weights = [exp((logit - largest) / temperature) for logit in logits]
    rising = sorted(range(len(logits)), key=logits.__getitem__)
    if 0 < top_k < len(logits):
        weights = [w * (x >= logits[rising[-top_k]]) for w, x in zip(weights, logits, strict=True)]
    removable = (1 - top_p) * fsum(weights)
    for token in rising[:-1]:
        removable -= weights[token]
        if removable >= 0:
            weights[token] = 0.0
    weights = [weight * (weight >= min_p) for weight in weights]
    total = fsum(weights)
    return [weight / total for weight in weights]
