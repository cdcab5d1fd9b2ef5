"""Launches that reach every branch of the sampler's kernels."""

import torch

from safeops_kernels.args import ClassMask, Penalty, SampleInputs, SampleSettings
from safeops_kernels.limits import MAX_VOCAB_SIZE
from safeops_kernels.sampling import launch

KERNELS = {"sample_summarize", "sample_draw"}


def launch_all(capability):
    floats, ints = torch.empty(2), torch.empty(2, dtype=torch.int64)
    for vocab in (50_257, MAX_VOCAB_SIZE):
        logits = torch.empty(2, vocab, dtype=torch.bfloat16)
        settings = SampleSettings(floats, ints, floats, floats, ints, ints, logits.bool())
        mask = ClassMask(ints.short(), ints, logits.int(), ints, width=2)
        launch.draw(SampleInputs(logits, settings, Penalty(floats, logits.bool(), ints), mask))
    launch.draw(SampleInputs(logits.float(), SampleSettings()))
