"""Loads a saved decode step in a process of its own, and saves what it gives for some calls."""

import os
import sys
from functools import partial
from pathlib import Path
from pickle import UnpicklingError

import pytest
import torch


@torch.no_grad()
def main(folder):
    sys.modules["transformers"] = None  # neither it nor the model's code is needed
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"  # unsafe pickle would import safeops itself
    with pytest.raises((RuntimeError, UnpicklingError)):
        torch.export.load(folder / "step.pt2")
    import safeops  # noqa: F401  It registers the operators and the types of the inputs.
    from tests.helpers import largest_allocation

    calls = torch.load(folder / "calls.pt")
    exported = torch.export.load(folder / "step.pt2").module()
    first, second = (torch._inductor.aoti_load_package(folder / "package.pt2") for _ in range(2))
    # In turn and on different tokens, which would show any state that they shared.
    results = [(exported(x, i), first(x, i), second(x.flip(0), i).flip(0)) for x, i in calls]
    allocations = [largest_allocation(partial(step, *calls[0])) for step in (exported, first)]
    torch.save((results, allocations), folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
