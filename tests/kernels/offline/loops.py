"""Launches of the kernels that are generated for some steps, at the sizes of real models."""

from unittest import mock

import torch

from tests.loops.fused import steps
from tests.loops.plain import gradients

KERNELS = {"scan", "scan_state_passing"}
JOBS = [
    (steps.affine, {"length": 600, "batch": 1, "channels": 8}),
    (steps.mamba, {"channels": 64, "state": 16}),
    (steps.lstm, {"size": 64, "dtype": torch.float16, "norm": torch.nn.LayerNorm}),
    (steps.gru, {}),
    (steps.hidden_markov, {}),
]


def launch_all(capability):
    with (
        mock.patch("safeops.loops.fused.api.device_obstacle", return_value=None),
        mock.patch("safeops.loops.fused.passes.use_triton", return_value=True),
        mock.patch(
            "safeops.loops.fused.sweeps._sum_product", lambda x, _: torch.zeros(x.meta.shape)
        ),
    ):
        for recurrence, options in JOBS:
            step, init, xs, closures = recurrence(**{"length": 3} | options)
            gradients(steps.fused_scan(step, init, xs), closures or [init])
