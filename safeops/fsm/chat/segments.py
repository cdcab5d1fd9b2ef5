"""`ChatSegments`: each token's labels, and its documents in the forms that attention takes."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._checks import check_size
from safeops._compat import make_block_mask, register_namedtuple
from safeops._ops import define_op
from safeops_kernels.common.hardware import cdiv

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

INT32_MAX = 2**31 - 1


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
        return document_offsets(torch.atleast_2d(self.document), max_documents)

    def document_mask(self, block_size: int = 128) -> "BlockMask":
        """For FlexAttention: each token sees its own document so far, and padding only itself."""
        check_size("block_size", block_size)
        document = torch.atleast_2d(self.document)
        padded, *lists = document_blocks(document, block_size)

        def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            seen: Tensor = (q > kv) & (padded[b, q] == padded[b, kv]) & (padded[b, q] >= 0)
            return seen | (q == kv)

        return make_block_mask(lists, document.shape[1], block_size, mask_mod)


register_namedtuple(ChatSegments, "safeops.ChatSegments")


# The ops below are plain PyTorch on every device. `document` is `[B, T]`, with −1 for padding.


# It is an op because on CUDA inductor can fail to compile cummax, and may ignore cumsum's dtype.
@define_op(
    "running_count(Tensor flags, Tensor? restarts, Tensor before) -> Tensor",
    fake=lambda flags, restarts, before: flags.new_empty(flags.shape, dtype=torch.int32),
)
def running_count(flags: Tensor, restarts: Tensor | None, before: Tensor) -> Tensor:
    """A segmented cumsum, which begins at `before`, `[..., 1]`, and at 0 again on each restart."""
    counts = before + flags.cumsum(-1, dtype=torch.int32)
    if restarts is not None:
        counts -= torch.where(restarts, counts - flags.int(), 0).cummax(-1).values
    return counts.contiguous()


@define_op(
    "document_offsets(Tensor document, SymInt max_documents) -> Tensor",
    fake=lambda document, max_documents: document.new_empty(max_documents + 1),
)
def document_offsets(document: Tensor, max_documents: int) -> Tensor:
    """Compute `ChatSegments.cu_seqlens`."""
    if document.numel() > INT32_MAX:
        raise ValueError(f"cu_seqlens takes up to {INT32_MAX} tokens, got {document.numel()}.")
    if document.numel() == 0:
        return document.new_zeros(max_documents + 1)
    # Padding between two tokens of one document stays in it.
    latest = document.cummax(1).values
    upcoming = torch.where(document < 0, INT32_MAX, document).flip(1).cummin(1).values.flip(1)
    document = torch.where(latest == upcoming, latest, -1)

    lengths = torch.arange(1, document.numel() + 1, dtype=torch.int32, device=document.device)
    end = (lengths * (document.flatten() >= 0)).max()  # only padding lies beyond it
    opens = pad(document[:, 1:] != document[:, :-1], (1, 0), value=True).flatten()
    counts = (opens & (lengths <= end)).cumsum(0)
    if document.is_cpu and counts[-1] > max_documents:
        raise ValueError(
            f"max_documents must be at least {counts[-1].item()} for these tokens, got "
            f"{max_documents}. Padding before a document counts as one too."
        )
    wanted = torch.arange(1, max_documents + 2, device=document.device)
    starts = torch.searchsorted(counts, wanted, out_int32=True).minimum(end)
    return torch.where(counts[-1] > max_documents, -1, starts)


def _list_blocks(blocks: Tensor) -> list[Tensor]:
    """Turn flags [B, queries, keys] into FlexAttention's counts and indices, for all heads."""
    flags = blocks[:, None].to(torch.uint8).contiguous()
    return [flags.sum(3).int(), flags.argsort(dim=3, descending=True, stable=True).int()]


def _new_blocks(document: Tensor, block_size: int) -> list[Tensor]:
    batch, count = len(document), cdiv(document.shape[1], block_size)
    lists = [(batch, 1, count), (batch, 1, count, count)] * 4
    return [document.new_empty(shape) for shape in [(batch, count * block_size), *lists]]


# It is an op because on a CPU inductor can't give FlexAttention a tensor that it computed itself.
@define_op("document_blocks(Tensor document, SymInt block_size) -> Tensor[]", fake=_new_blocks)
def document_blocks(document: Tensor, block_size: int) -> list[Tensor]:
    """Return `document` padded to whole blocks, and then the lists that `make_block_mask` takes.

    They follow from each block's first and last document. `create_block_mask` tests all T² pairs.
    """
    batch, length = document.shape
    count = cdiv(length, block_size)
    padded = document.new_full((batch, count * block_size), -1)
    padded[:, :length] = document
    blocks = padded.view(batch, count, block_size)
    first, last = torch.where(blocks < 0, INT32_MAX, blocks).amin(2), blocks.amax(2)
    uniform = blocks.amin(2) == last
    n = torch.arange(count, device=document.device)
    seen = (n[:, None] > n) & (first[:, :, None] == last[:, None, :])
    full = seen & uniform[:, :, None] & uniform[:, None, :]
    partial = (seen & ~full) | (n[:, None] == n)
    lists = [x for flags in (partial, full, partial.mT, full.mT) for x in _list_blocks(flags)]
    return [padded, *lists]
