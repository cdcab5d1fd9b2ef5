"""Launches that reach every tile of the projection kernels."""

import itertools

import torch

from safeops_kernels.projection import launch

KERNELS = {"project_gemv", "project_gemm", "project_groups_gemm"}


def launch_all(capability):
    for rows, size, width in (1, 64, 5000), (8, 64, 1000), (64, 64, 2048), (64, 8192, 2048):
        x, weight = (torch.empty(n, width, dtype=torch.bfloat16) for n in (rows, size))
        launch.project(x, (weight,) * 3, (x.new_empty(rows, size),) * 3)
    for rows, dtype in itertools.product((8, 4096), (torch.bfloat16, torch.float32)):
        x, weight = torch.empty(rows, 1024, dtype=dtype), torch.empty(8, 1024, 1024, dtype=dtype)
        for each in weight, weight.mT:
            launch.project_groups(x, each, torch.empty(8, dtype=torch.int32), torch.empty_like(x))
