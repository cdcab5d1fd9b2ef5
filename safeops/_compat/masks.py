"""FlexAttention's BlockMask, through its constructor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def make_block_mask(
    lists: list[Tensor], length: int, block_size: int, visible: Callable[..., Tensor]
) -> "BlockMask":
    """`lists` are the counts and indices of the partly and then the fully seen blocks: those of
    keys for each block of queries, and then those of queries for each block of keys.

    `from_kv_blocks` would find the second half by a vmap, which syncs and can't be exported.
    """
    from torch.nn.attention.flex_attention import BlockMask

    arguments: list[Any] = [(length, length), *lists, (block_size, block_size), visible]
    return BlockMask(*arguments)
