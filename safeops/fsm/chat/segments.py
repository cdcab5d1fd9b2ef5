"""`ChatSegments`: each token's labels, and its documents in the forms that attention takes."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from safeops._checks import check_size
from safeops._compat import make_block_mask, register_namedtuple
from safeops.fsm.chat import ops

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class ChatSegments(NamedTuple):
    """Every field is int32, and all but `carry` are shaped like the tokens. −1 means none."""

    role: Tensor
    """An index into `ChatSegmenter.roles`, from the header's closing token to the end token."""
    part: Tensor
    """A `ChatPart`. Padding is OUTSIDE."""
    turn: Tensor
    """The latest turn's number in its document, from 0."""
    document: Tensor
    """The document's number in its row, from 0."""
    position: Tensor
    """The number of real tokens before this one in its document."""
    carry: Tensor
    """`[..., 4]`, what `previous` continues from: the state, and the three counts so far."""

    def cu_seqlens(self, max_documents: int) -> Tensor:
        """int32 `[max_documents + 1]`: where documents start in the flattened tokens.

        The last offset repeats. Padding before a document counts as a document of its own, and
        padding after the last lies past the last offset. If they don't all fit, the CPU raises
        ValueError. On CUDA, where that would be a sync, every offset is −1.
        """
        check_size("max_documents", max_documents)
        return ops.document_offsets(_batched(self.document), max_documents)

    def document_mask(self, block_size: int = 128) -> "BlockMask":
        """For FlexAttention: each token sees its own document so far, and padding only itself."""
        check_size("block_size", block_size)
        document = _batched(self.document)
        padded, *lists = ops.document_blocks(document, block_size)

        def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            seen: Tensor = (q > kv) & (padded[b, q] == padded[b, kv]) & (padded[b, q] >= 0)
            return seen | (q == kv)

        return make_block_mask(lists, document.shape[1], block_size, mask_mod)


register_namedtuple(ChatSegments, "safeops.ChatSegments")


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x[None]
