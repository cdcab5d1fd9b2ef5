"""What a release stored opens here, and goes on to give what it gave there."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from safeops.nn import Scalar
from tests.helpers import assert_near, run_python
from tests.stored import store

RELEASES = {"0.1.0": "b1b656fbfde294b47a5e30d2f91b644e0c0777cf"}
ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git history"),
]


@pytest.fixture(scope="module", params=RELEASES)
def folder(request, tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("stored")
    archive = ["git", "archive", RELEASES[request.param], "safeops", "kernels"]
    source = subprocess.run(archive, cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], cwd=folder, input=source, check=True)
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{folder / 'kernels'}"}
    subprocess.run([sys.executable, store.__file__, folder], env=environment, check=True)
    assert Path(torch.load(folder / "results.pt")["source"]).is_relative_to(folder)
    return folder


def assert_as_stored(results, folder, name):
    for result, expected in zip(results, torch.load(folder / "results.pt")[name], strict=True):
        assert_near(result, expected)


def assert_transformers_adapters_open(folder):
    def load(name):
        return torch.load(folder / f"{name}.pt", weights_only=False)

    for name in "decoder_llama", "decoder_adapted", "decoder_hybrid":
        assert_as_stored(store.decode(load(name)), folder, name)
    model, cache = load("generate")
    assert_as_stored(store.generate_on(model, cache), folder, "generate")
    ids, positions = torch.tensor([[1, 2, 3, 4, 5, 6]]), torch.tensor([[0, 1, 0, 1, 2, 3]])
    for name in store.HYBRIDS:
        model = pickle.loads(pickle.dumps(load(name)))  # What was opened can be stored again.
        assert_as_stored(store.run_hybrid(model), folder, name)
        assert_as_stored(model(ids, position_ids=positions).logits.split([2, 4], 1), folder, name)

    # Here a module that is gone is the first that the new process hears of safeops.
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).get_seq_length())"
    assert run_python("-c", script, folder / "cache.pickle").strip() == "4"


@torch.no_grad()
def test_everything_opens_and_gives_the_same_results(folder):
    """One test, so that parallel workers don't each store it all."""
    layers, scalar = store.make_layers(), Scalar(0.0)
    nn.ModuleList([layers, scalar]).load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_as_stored([layer(store.inputs(2, 5)) for layer in layers], folder, "state_dict")
    assert scalar() == 1.5

    for kind in store.KINDS:
        layers, caches, pages = torch.load(folder / f"{kind}.pt", weights_only=False)
        assert_as_stored(store.go_on_by_allocator(store.Step(layers, caches), pages), folder, kind)

    step = store.Step(*pickle.loads((folder / "by_hand.pickle").read_bytes()))
    assert_as_stored(store.go_on_by_hand(step), folder, "by_hand")
    assert_transformers_adapters_open(folder)

    program = torch.export.load(folder / "by_hand.pt2").module()
    assert_as_stored(store.go_on_by_hand(program), folder, "by_hand")
    program = torch.export.load(folder / "pages.pt2").module()
    results = store.feed_from_the_start(program)
    assert_as_stored(results, folder, "from_the_start")
    assert_near(program(store.inputs(2, 3), torch.load(folder / "index.pt")), results[0])


@pytest.mark.slow
@torch.no_grad()
def test_a_package_of_a_stored_program_takes_an_allocators_index(folder):
    program, path = torch.export.load(folder / "pages.pt2"), str(folder / "package.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    results = store.feed_from_the_start(torch._inductor.aoti_load_package(path))
    assert_as_stored(results, folder, "from_the_start")
