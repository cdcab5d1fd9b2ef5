"""Keeps packed samples apart in every layer of a hybrid model.

Each kind of stock layer heeds only some of the ways to mark them, and only in some calls. So the
base model reads all of the marks, once, and hands each kind of layer what it understands.
"""

from safeops.hf.packing.model import (
    PACKING_ARGUMENTS,
    MarksMixin,
    Packing,
    PackingMixin,
    first_given,
    layer_samples,
    with_marks,
)

__all__ = [
    "PACKING_ARGUMENTS",
    "MarksMixin",
    "Packing",
    "PackingMixin",
    "first_given",
    "layer_samples",
    "with_marks",
]
