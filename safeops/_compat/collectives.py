"""torch's functional collectives, which compile and have gradients."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import _functional_collectives as functional


def all_to_all(x: Tensor, group: ProcessGroup) -> Tensor:
    """Rank r sends `x[s]` to rank s, where it becomes `result[r]`."""
    result = functional.all_to_all_single(x.contiguous(), None, None, group)
    arrived: Tensor = functional.wait_tensor(result)
    return arrived
