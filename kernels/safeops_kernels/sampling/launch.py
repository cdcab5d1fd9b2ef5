"""The sampler's Triton back end."""

import torch

from safeops_kernels.args import SAMPLE_BLOCK, Choice, SampleInputs
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import launcher
from safeops_kernels.sampling.draw import FIELDS, Scratch, sample_draw, sample_summarize
from safeops_kernels.sampling.scores import Rows

TILE = 16  # blocks that a program summarizes


def draw(inputs: SampleInputs) -> Choice:
    rows = len(logits := inputs.logits)
    logprobs = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    choice = Choice(logits.new_empty(rows, dtype=torch.int64), *logprobs)
    _draw(inputs, choice)
    return choice


def _as_rows(inputs: SampleInputs) -> Rows:
    logits, settings, penalty, class_mask = inputs
    named = settings._asdict()
    for record in penalty, class_mask:
        named |= {} if record is None else record._asdict()
    allowed, _ = named.pop("allowed"), named.pop("width", None)
    return Rows(
        logits=logits,
        logit_row_stride=logits.stride(0),
        logit_stride=logits.stride(1),
        allowed=allowed,
        allowed_row_stride=None if allowed is None else allowed.stride(0),
        allowed_stride=None if allowed is None else allowed.stride(1),
        **{name: None if x is None else x.contiguous() for name, x in named.items()},
    )


@launcher
def _draw(inputs: SampleInputs, choice: Choice) -> None:
    rows, (count, vocab), new = _as_rows(inputs), inputs.logits.shape, inputs.logits.new_empty
    tiles = cdiv(vocab, TILE * SAMPLE_BLOCK)
    blocks = tiles * TILE
    summaries = new(count, FIELDS.value, blocks, dtype=torch.float32)
    scratch = Scratch(summaries, None, None, None)
    if any(x is not None for x in (rows.top_k, rows.top_p, rows.min_p)):
        scratch = scratch._replace(
            listed=new(count, blocks, dtype=torch.int32),
            scores=new(count, vocab, dtype=torch.float32),
            ids=new(count, vocab, dtype=torch.int32),
        )
    sample_summarize[count, tiles](rows, summaries, V=vocab, B=blocks, TILE=TILE)
    sample_draw[(count,)](
        rows, scratch, choice, V=vocab, B=blocks, BLOCK_B=next_power_of_2(blocks), num_warps=8
    )
