"""Without a GPU, the tests run the Triton kernels through Triton's interpreter."""

import inspect
import os
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

from safeops._plans import forget_plans

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

collect_ignore = ["tests/kernels/compile_offline.py", "tests/kernels/offline"]  # they need Triton


@pytest.hookimpl(tryfirst=True)  # before -m chooses among them
def pytest_collection_modifyitems(items):
    for item in items:
        if quick := item.get_closest_marker("quick_cases"):  # noqa: SIM102
            if not any(fnmatchcase(item.callspec.id, pattern) for pattern in quick.args):
                item.add_marker(pytest.mark.thorough)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    forget_plans()  # some tests change the tiles
    with torch._dynamo.config.patch(recompile_limit=8):  # transformers' generate raises it for good
        yield
    torch.set_default_device(None)  # some examples set it
    torch.nn.modules.module._global_buffer_registration_hooks.clear()  # a failed export leaves one


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    """It patches triton.language at every call of a helper, which is nearly half of its time."""
    if "TRITON_INTERPRET" not in os.environ or find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


@pytest.fixture
def like_cuda(monkeypatch):
    """Take the GPU's paths on any device: no index is read on the host."""
    monkeypatch.setattr("safeops.cache.backends.raises_at_once", lambda device: False)


@pytest.fixture
def without_fla(monkeypatch):
    """transformers' delta-rule models run their own PyTorch definition, not fla's kernels."""
    transformers = pytest.importorskip("transformers")
    gated = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    kimi = "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
    packages = dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid"], gated)
    packages |= dict.fromkeys(["lara_mini", "qwen4", "qwen4_exp", "qwen4_moe"], gated)
    packages |= dict.fromkeys(["kimi_linear", "bailing_hybrid", "glm5_next"], kimi)
    for package, rules in packages.items():
        if hasattr(transformers.models, package):
            module = import_module(f"transformers.models.{package}.modeling_{package}")
            for rule in rules:
                monkeypatch.setattr(module, rule, inspect.unwrap(getattr(module, rule)))
