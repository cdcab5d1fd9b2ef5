"""Real processes under torchrun, with gloo. Each script checks against one process's result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs distributed")


def run_ranks(script, ranks, backend="eager", *, gpus=False):
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, f"--nproc-per-node={ranks}", "-m", f"tests.distributed.{script}"]
    settings = {"OMP_NUM_THREADS": "1", "COMPILE_BACKEND": backend}
    settings |= {"NCCL_SOCKET_IFNAME": "lo"} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("all checks passed") == ranks


@pytest.mark.cuda
def test_time_parallel_over_nccl():
    """One GPU is one rank, but every collective and kernel of the path runs."""
    run_ranks("nccl", 1, "inductor", gpus=True)


def test_each_way_to_shard_on_two_ranks():
    run_ranks("basics", 2)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("script", "ranks"), [("sequence", 3), ("sharding", 4), ("layers", 2), ("compared", 2)]
)
def test_ranks_agree_with_one_process(script, ranks, backend):
    run_ranks(script, ranks, backend)


@pytest.mark.thorough
def test_each_rank_generates_on_its_own():
    pytest.importorskip("transformers")
    run_ranks("rollouts", 2)
