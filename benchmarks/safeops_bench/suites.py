"""Every subcommand with its default sizes, and the suites, which run many sizes and variants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from safeops_bench.cases import (
    cache,
    channel,
    constrain,
    delta,
    fsm,
    generate,
    layers,
    linear,
    models,
    recurrent_models,
    scan,
    training,
)
from safeops_bench.harness.case import Case, Setup

FLOATS = ("bfloat16", "float16", "float32")
SCAN_DTYPES = ("float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32")
MAX_STATES = 32_767  # TokenFSM's documented limit

# A suite's job is a variant and the first sizes of its command. The other sizes keep the defaults.
Jobs = Sequence[tuple[str, Sequence[int]]]


@dataclass
class Command:
    summary: str
    cases: Callable[[Setup], Iterator[Case]]
    # Each size becomes a flag. Its two defaults are for CUDA and for any other device.
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    variants: Sequence[str] = ()  # The first is the default.
    dtypes: Sequence[str] = FLOATS
    needs_transformers: bool = False
    peers: Sequence[str] = ()  # that --peers chooses among, where they are slow

    @property
    def default_variant(self) -> str:
        return self.variants[0] if self.variants else "plain"

    def default_shape(self, device: torch.device) -> dict[str, int]:
        on_cuda = device.type == "cuda"
        return {name: gpu if on_cuda else cpu for name, (gpu, cpu) in self.sizes.items()}

    def default_dtype(self, device: torch.device) -> str:
        return "float32" if self.dtypes is FLOATS and device.type != "cuda" else self.dtypes[0]


def check_shape(shape: dict[str, int]) -> None:
    if "capacity" in shape and shape["live"] > shape["capacity"]:
        raise ValueError(f"live must be at most capacity={shape['capacity']}, got {shape['live']}")
    if "kv_heads" in shape and shape["heads"] % shape["kv_heads"]:
        raise ValueError(
            f"heads must be a multiple of kv_heads={shape['kv_heads']}, got {shape['heads']}"
        )
    if "value_heads" in shape and shape["value_heads"] % shape["heads"]:
        raise ValueError(
            f"value_heads must be a multiple of heads={shape['heads']}, got {shape['value_heads']}"
        )
    if "states" in shape and shape["states"] > MAX_STATES:
        raise ValueError(f"states must be at most {MAX_STATES}, got {shape['states']}")


def _run_jobs(name: str, on_gpu: Jobs, on_cpu: Jobs, setup: Setup) -> Iterator[Case]:
    """Our blocks run uncompiled here, as the peers do, so that wall times compare."""
    command = COMMANDS[name]
    for variant, sizes in on_gpu if setup.on_cuda else on_cpu:
        shape = command.default_shape(setup.device) | dict(zip(command.sizes, sizes, strict=False))
        yield from command.cases(replace(setup, shape=shape, variant=variant, compiled=False))


# As [batch, length, heads, dim].
WIDE, LONG = (8, 4096, 16, 128), (1, 32768, 16, 128)
NARROW, SMALL = (16, 2048, 16, 64), (2, 1024, 16, 128)
BETWEEN = [(4, 4096, 16, 128), (3, 6000, 16, 128), (8, 4096, 16, 64), (2, 16384, 16, 64)]
CPU_LINEAR = (1, 8192, 8, 64)


def linear_suite(setup: Setup) -> Iterator[Case]:
    on_gpu = [(x, sizes) for x in ("plain", "decay") for sizes in (WIDE, LONG, NARROW, SMALL)]
    on_gpu += [("plain", sizes) for sizes in BETWEEN]
    on_gpu += [("normalize", WIDE), ("normalize", NARROW), ("packed", LONG)]
    on_cpu = [(variant, CPU_LINEAR) for variant in ("plain", "decay", "normalize", "packed")]
    return _run_jobs("linear", on_gpu, on_cpu, setup)


# As [batch, length, heads, value_heads, dim].
DELTA_JOBS = {
    "wide": ("plain", (8, 4096, 16, 32, 128)),
    "long": ("plain", (1, 32768, 16, 32, 128)),
    "packed": ("packed", (1, 32768, 16, 32, 128)),
    "shard": ("plain", (1, 32768, 4, 8, 128)),
    "bare": ("bare", (1, 32768, 16, 16, 128)),
    "slow": ("slow", (1, 32768, 16, 32, 128)),
    "narrow": ("bare", (16, 2048, 16, 16, 64)),
    "small": ("bare", (2, 1024, 16, 16, 128)),
}
CPU_DELTA = (1, 8192, 8, 8, 64)


def delta_suite(setup: Setup) -> Iterator[Case]:
    return _run_jobs("delta", list(DELTA_JOBS.values()), [("bare", CPU_DELTA)], setup)


def channel_suite(setup: Setup) -> Iterator[Case]:
    shapes = ("", WIDE), ("", LONG), ("-packed", LONG)
    on_gpu = [(name + kind, sizes) for name in ("kda", "gla") for kind, sizes in shapes]
    return _run_jobs("channel", on_gpu, [("kda", ()), ("gla", ())], setup)


def layer_suite(setup: Setup) -> Iterator[Case]:
    on_gpu = [("plain", ()), *(("decode", (batch,)) for batch in (1, 32, 256))]
    return _run_jobs("layer", on_gpu, [("plain", ()), ("decode", ())], setup)


# As [batch, capacity, live]. The last of these has 1 GB live in bfloat16.
DECODES = [(1, 8192, 512), (1, 32768, 32768), (32, 8192, 1024), (32, 8192, 8192)]
GPU_CACHE_JOBS = [
    *((variant, sizes) for variant in ("plain", "paged") for sizes in DECODES),
    ("fp8", DECODES[-1]),
    ("roomy", (1, 131072, 512)),
    ("roomy", (16, 131072, 512)),
    ("prefill", (1, 8192, 4096)),
]
CPU_CACHE_JOBS = [
    *((variant, (4, 4096, 512)) for variant in ("plain", "paged", "fp8")),
    *((variant, (4, 4096, 4096)) for variant in ("plain", "paged")),
    ("roomy", (4, 131072, 512)),
    ("prefill", (1, 4096, 1024)),
]


def cache_suite(setup: Setup) -> Iterator[Case]:
    return _run_jobs("cache", GPU_CACHE_JOBS, CPU_CACHE_JOBS, setup)


# As [batch, live, heads]. The first of these has 1 GB live in bfloat16.
GPU_LATENT_JOBS = [
    *((variant, (128, 7282)) for variant in ("plain", "paged", "fp8")),
    ("paged", (1, 32768)),
    ("paged", (64, 4096, 128)),
    ("prefill", (1, 4096)),
]


def latent_suite(setup: Setup) -> Iterator[Case]:
    return _run_jobs("latent", GPU_LATENT_JOBS, [("plain", ()), ("paged", ())], setup)


# As [batch, length].
GPU_TOKENS = [(8, 4096), (512, 32768), (1, 2**20)]
CPU_TOKENS = [(8, 4096), (1, 10**5), (1, 10**6), (1, 10**7)]
STATES = (16, 64, 256)


def fsm_suite(setup: Setup) -> Iterator[Case]:
    on_gpu, on_cpu = ([("plain", sizes) for sizes in x] for x in (GPU_TOKENS, CPU_TOKENS))
    yield from _run_jobs("fsm", on_gpu, on_cpu, setup)
    for states in STATES:
        machines = [("plain", (*sizes, states)) for sizes in GPU_TOKENS]
        yield from _run_jobs("machine", machines, [("plain", (*CPU_TOKENS[0], states))], setup)
    yield from _run_jobs("fsm", [("scan", GPU_TOKENS[0])], [("scan", CPU_TOKENS[0])], setup)


# As [batch, length, channels].
SCAN_JOBS = [
    ("plain", (8, 4096, 1024)),
    ("plain", (1, 2**20, 16)),
    ("tanh", (8, 4096, 1024)),
    ("mamba", (4, 2048, 2048)),
    ("lstm", (64, 1024, 128)),
    ("norm-lstm", (64, 1024, 128)),
    ("machine", (8, 4096)),
]


def scan_suite(setup: Setup) -> Iterator[Case]:
    """The LSTMs run in float16, where their weights fit on chip and cuDNN is at its fastest."""
    for job in SCAN_JOBS if setup.on_cuda else [("plain", ()), ("lstm", ())]:
        dtype = torch.float16 if "lstm" in job[0] and setup.on_cuda else setup.dtype
        yield from _run_jobs("scan", [job], [job], replace(setup, dtype=dtype))


# These are so small that a GPU finishes each call's kernels before the host launches the next.
EAGER_STATE = {"batch": 1, "heads": 4, "dim": 64}
EAGER_CACHE = {"batch": 1, "capacity": 1024, "live": 64, "heads": 8, "kv_heads": 2, "dim": 64}


def eager_suite(setup: Setup) -> Iterator[Case]:
    yield linear.eager_call(replace(setup, shape=EAGER_STATE))
    yield cache.eager_kv_call(replace(setup, shape=EAGER_CACHE))
    yield cache.eager_kv_call(replace(setup, shape=EAGER_CACHE, variant="paged"))
    yield cache.eager_state_call(replace(setup, shape=EAGER_STATE))
    yield from _run_jobs("decode", [("eager", ())], [("eager", ())], setup)


DELTA_HEADS = {"heads": (16, 4), "value_heads": (32, 8), "dim": (128, 64)}
COMMANDS = {
    "linear": Command(
        "linear_attention, forward and backward",
        linear.attention,
        {"batch": (8, 1), "length": (4096, 2048), "heads": (16, 8), "dim": (128, 64)},
        variants=("plain", "decay", "normalize", "packed", "delta"),
    ),
    "delta": Command(
        "the gated delta rule as models call it, forward and backward",
        delta.gated_delta_rule,
        {"batch": (8, 1), "length": (4096, 2048)} | DELTA_HEADS,
        variants=("plain", "packed", "bare", "slow"),
        peers=delta.PEERS,
    ),
    "channel": Command(
        "KDA or GLA, which decay each key channel, forward and backward",
        channel.channel_decay,
        {"batch": (8, 1), "length": (4096, 2048), "heads": (16, 8), "dim": (128, 64)},
        variants=channel.VARIANTS,
        peers=channel.PEERS,
    ),
    "conv": Command(
        "causal_conv1d with a bias and SiLU, forward and backward",
        layers.convolution,
        {"batch": (4, 1), "length": (4096, 2048), "channels": (8192, 1024), "size": (4, 4)},
    ),
    "layer": Command(
        "a whole GatedDeltaNet, eager and compiled; or its decode step",
        layers.gated_delta_net,
        {"batch": (4, 1), "length": (4096, 1024)} | DELTA_HEADS,
        variants=("plain", "decode"),
    ),
    "cache": Command(
        "KVCache, one decode step's attention",
        cache.attention,
        {"batch": (32, 4), "capacity": (8192, 4096), "live": (1024, 512)}
        | {"heads": (32, 16), "kv_heads": (8, 4), "dim": (128, 64)},
        variants=("plain", "paged", "fp8", "roomy", "prefill"),
    ),
    "latent": Command(
        "a latent KVCache, one decode step's attention",
        cache.latent_attention,
        {"batch": (128, 4), "live": (7282, 1024), "heads": (16, 16), "dim": (512, 512)},
        variants=("plain", "paged", "fp8", "prefill"),
    ),
    "fsm": Command(
        "segment_fsm, or scan on its machine",
        fsm.segments,
        {"batch": (8, 8), "length": (4096, 4096)},
        variants=("plain", "scan"),
        dtypes=INTEGERS,
    ),
    "machine": Command(
        "TokenFSM",
        fsm.random_machine,
        {"batch": (8, 8), "length": (4096, 4096), "states": (16, 16)},
        dtypes=INTEGERS,
    ),
    "scan": Command(
        "scan on a plain step, forward and backward",
        scan.recurrence,
        {"batch": (8, 4), "length": (4096, 256), "channels": (1024, 64)},
        variants=tuple(dict(SCAN_JOBS)),
        dtypes=SCAN_DTYPES,
        peers=scan.PEERS,
    ),
    "state": Command(
        "StateCache, one decode step of the gated delta rule",
        cache.state_step,
        {"batch": (256, 8), "heads": (32, 16), "dim": (128, 128)},
    ),
    "train": Command(
        "a training step of four GatedDeltaNet blocks",
        training.own_model,
        {"batch": (4, 1), "length": (4096, 1024), "heads": (16, 4), "dim": (128, 64)},
    ),
    "train-hybrid": Command(
        "a training step of a transformers hybrid, with use_linear_attention",
        training.hybrid_model,
        {"batch": (4, 1), "length": (4096, 256)},
        needs_transformers=True,
    ),
    "train-recurrent": Command(
        "a training step of Kimi Linear or Mamba-2, with use_linear_attention",
        recurrent_models.training_step,
        {"batch": (2, 1), "length": (4096, 256), "blocks": (16, 4), "heads": (16, 2)},
        variants=recurrent_models.VARIANTS,
        needs_transformers=True,
        peers=recurrent_models.PEERS,
    ),
    "linear-suite": Command("linear_attention at many shapes, with its options", linear_suite),
    "delta-suite": Command("the gated delta rule at many shapes", delta_suite, peers=delta.PEERS),
    "channel-suite": Command(
        "KDA and GLA on wide, long and packed batches", channel_suite, peers=channel.PEERS
    ),
    "layer-suite": Command(
        "a GatedDeltaNet in training, and decoding at three batches", layer_suite
    ),
    "cache-suite": Command("KVCache at many shapes: pages, fp8 and prefill too", cache_suite),
    "latent-suite": Command("a latent KVCache at many shapes", latent_suite),
    "fsm-suite": Command(
        "segment_fsm and TokenFSM at many shapes, and scan", fsm_suite, dtypes=INTEGERS
    ),
    "scan-suite": Command(
        "scan on an affine step, a tanh, Mamba's, two LSTMs and a token machine",
        scan_suite,
        dtypes=SCAN_DTYPES,
        peers=scan.PEERS,
    ),
    "compile-time": Command(
        "compile time by length, beside an unrolled loop's",
        fsm.compile_times,
        variants=("plain", "op"),
        dtypes=INTEGERS,
    ),
    "decode": Command(
        "Decoder, a whole model's step beside transformers' caches",
        models.decode_step,
        {"batch": (1, 1), "capacity": (8192, 8192), "live": (512, 512)},
        variants=("plain", "watched"),
        needs_transformers=True,
    ),
    "generate": Command(
        "Engine, on requests of up to `prompt` tokens that each ask for up to `new` more",
        generate.generation,
        {"requests": (64, 16), "samples": (1, 4), "batch": (64, 64)}
        | {"prompt": (768, 192), "new": (256, 64)},
        variants=("plain", "hybrid"),
        needs_transformers=True,
        peers=generate.PEERS,
    ),
    "constrain": Command(
        "a JSON schema's machine: building it, and Engine's decoding under it",
        constrain.constrained,
        {"batch": (64, 64), "vocabulary": (150_000, 150_000), "new": (128, 16)},
        needs_transformers=True,
    ),
    "eager": Command(
        "the host time of uncompiled decode calls, and of a whole Decoder step",
        eager_suite,
        needs_transformers=True,
    ),
}
DEFAULT_COMMANDS = ("linear", "cache", "fsm")
