"""Each token's document `[B, T]`, with −1 for padding, in the forms that attention takes."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._compat import define_mutating_op, make_block_mask
from safeops_kernels.common.hardware import cdiv

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

LARGEST = 2**31 - 1


def _new_offsets(document: Tensor, max_documents: int) -> Tensor:
    return document.new_empty(max_documents + 1)


def _offsets(document: Tensor, max_documents: int) -> Tensor:
    if document.numel() > LARGEST:
        raise ValueError(f"cu_seqlens takes up to {LARGEST} tokens, got {document.numel()}.")
    if document.numel() == 0:
        return document.new_zeros(max_documents + 1)
    # Padding between two tokens of one document stays in it.
    latest = document.cummax(1).values
    upcoming = torch.where(document < 0, LARGEST, document).flip(1).cummin(1).values.flip(1)
    document = torch.where(latest == upcoming, latest, -1)

    places = torch.arange(1, document.numel() + 1, dtype=torch.int32, device=document.device)
    end = (places * (document.flatten() >= 0)).max()
    opens = pad(document[:, 1:] != document[:, :-1], (1, 0), value=True).flatten()
    counts = (opens & (places <= end)).cumsum(0)
    if document.is_cpu and counts[-1] > max_documents:
        raise ValueError(
            f"max_documents must be at least {counts[-1].item()} for these tokens, got "
            f"{max_documents}. Padding before a document counts as one too."
        )
    wanted = torch.arange(1, max_documents + 2, device=document.device)
    starts = torch.searchsorted(counts, wanted, out_int32=True).minimum(end)
    return torch.where(counts[-1] > max_documents, -1, starts)


offsets = define_mutating_op("document_offsets", _offsets, _new_offsets, [])


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """[B, queries, keys] flags as FlexAttention's counts and indices, for all heads."""
    flags = blocks[:, None].to(torch.uint8).contiguous()
    return flags.sum(3).int(), flags.argsort(dim=3, descending=True, stable=True).int()


def _new_blocks(document: Tensor, block_size: int) -> list[Tensor]:
    batch, count = len(document), cdiv(document.shape[1], block_size)
    shapes = (batch, count * block_size), *[(batch, 1, count), (batch, 1, count, count)] * 4
    return [document.new_empty(shape) for shape in shapes]


def _blocks(document: Tensor, block_size: int) -> list[Tensor]:
    """The documents in whole blocks, and the lists that `make_block_mask` takes.

    They follow from each block's first and last document. `create_block_mask` tests all T² pairs.
    """
    padded, *_ = _new_blocks(document, block_size)
    padded.fill_(-1)[:, : document.shape[1]] = document
    blocks = padded.view(len(padded), padded.shape[1] // block_size, block_size)
    first, last = torch.where(blocks < 0, LARGEST, blocks).amin(2), blocks.amax(2)
    uniform = blocks.amin(2) == last
    n = torch.arange(blocks.shape[1], device=document.device)
    seen = (n[:, None] > n) & (first[:, :, None] == last[:, None, :])
    full = seen & uniform[:, :, None] & uniform[:, None, :]
    partial = (seen & ~full) | (n[:, None] == n)
    return [padded, *(x for flags in (partial, full, partial.mT, full.mT) for x in _listed(flags))]


# An op, because on a CPU inductor can't give FlexAttention a tensor that its own code computes.
find_blocks = define_mutating_op("document_blocks", _blocks, _new_blocks, [])


def block_mask(document: Tensor, block_size: int) -> "BlockMask":
    padded, *lists = find_blocks(document, block_size)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        seen: Tensor = (q > kv) & (padded[b, q] == padded[b, kv]) & (padded[b, q] >= 0)
        return seen | (q == kv)

    return make_block_mask(lists, document.shape[1], block_size, mask_mod)
