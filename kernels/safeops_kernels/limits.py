"""What the kernels can run. Each function returns the obstacle in words, or None."""

from functools import cache
from importlib.util import find_spec

import torch

from safeops_kernels.common import hardware

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_SIZE = 256
MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512  # in a KV cache
MAX_TOKENS = 2**30  # per sequence: the kernels count them in 32 bits
MAX_CONV_SIZE = 32  # each tap is unrolled
MAX_MARKER_IDS = 256  # each id is one unrolled comparison
MAX_VOCAB_SIZE = 2**20  # one program holds a number for each block of a row


@cache
def device_obstacle(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu":
        from safeops_kernels.common.primitives import INTERPRETED

        if INTERPRETED:
            return None
        return "the tensors are on the CPU, and Python was not started with TRITON_INTERPRET=1"
    if device.type != "cuda" or torch.version.hip is not None:
        return f"the kernels need an NVIDIA GPU, got {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the kernels need compute capability 8.0 or later, got {major}.{minor}"
    return None


def _dtype_obstacle(dtype: torch.dtype) -> str | None:
    if dtype not in FLOAT_DTYPES:
        return f"the kernels take float16, bfloat16 or float32, got {dtype}"
    return None


def attention_obstacle(dtype: torch.dtype, length: int, *head_sizes: int) -> str | None:
    if length > MAX_TOKENS:
        return f"the kernels take up to {MAX_TOKENS} tokens a sequence, got {length}"
    if max(head_sizes) > MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {MAX_HEAD_SIZE}, got {max(head_sizes)}"
    return _dtype_obstacle(dtype)


def kv_obstacle(keys: torch.Tensor, value_dim: int, dtype: torch.dtype, length: int) -> str | None:
    """For a cache with this buffer of keys, and queries of this dtype."""
    if (head_dim := keys.shape[3]) > MAX_KEY_SIZE or value_dim > MAX_VALUE_SIZE:
        return (
            f"the kernels take head sizes up to {MAX_KEY_SIZE} for keys and {MAX_VALUE_SIZE} for "
            f"values, got {head_dim} and {value_dim}"
        )
    if dtype == torch.float32 and max(head_dim, value_dim) > MAX_HEAD_SIZE:
        if obstacle := device_obstacle(keys.device):
            return obstacle
        if not hardware.describe(keys.device).fits_large_tiles:
            return f"on this GPU, the kernels take float32 head sizes up to {MAX_HEAD_SIZE}"
    if keys.dtype == torch.float8_e4m3fn and (obstacle := fp8_obstacle(keys.device)):
        return obstacle
    return attention_obstacle(dtype, length, 1)


def group_obstacle(length: int, group: int) -> str | None:
    if length * group > MAX_TOKENS:
        return f"the kernels take up to {MAX_TOKENS} queries a KV head, got {length} × {group}"
    return None


@cache
def fp8_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return "the kernels need compute capability 8.9 or later for float8"
    return None


def walk_obstacle(length: int) -> str | None:
    if length > MAX_TOKENS:
        return f"a machine this large takes up to {MAX_TOKENS} tokens a row, got {length}"
    return None


def marker_obstacle(count: int) -> str | None:
    if count > MAX_MARKER_IDS:
        return f"the kernel takes up to {MAX_MARKER_IDS} marker ids in all, got {count}"
    return None


def sampling_obstacle(dtype: torch.dtype, vocab_size: int) -> str | None:
    if vocab_size > MAX_VOCAB_SIZE:
        return f"the kernels take a vocabulary of up to {MAX_VOCAB_SIZE}, got {vocab_size}"
    return _dtype_obstacle(dtype)
