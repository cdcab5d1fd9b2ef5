"""A call that any layer would refuse changes none of them."""

import pytest
import torch

from safeops import CacheIndex, KVCache, StateCache, screen_index
from tests.cache.mirror import contents


def make_caches(path):
    return [
        *(StateCache(2, 1, 16, 16, conv_dim=1, conv_size=2, **path) for _ in range(2)),
        *(KVCache(2, 8, 1, 16, **path) for _ in range(2)),
        *(KVCache(2, 6, 1, 16, window=2, ring=True, **path) for _ in range(2)),
    ]


def run(caches, index):
    x = torch.ones(*index.positions.shape, 1, 16, device=index.positions.device)
    for cache in caches:
        cache(x, x, x, index)
        if isinstance(cache, StateCache):
            cache.convolve(x[..., 0], x.new_ones(1, 2), index)


@pytest.mark.quick_cases("torch_*", "kernels-False-1")
@pytest.mark.parametrize("behind", range(6))
@pytest.mark.parametrize("packed", [False, True])
def test_one_layer_that_missed_a_step(path, behind, packed):
    def index_of(first, second):
        positions = torch.tensor([first, second], device=path["device"])
        offsets = torch.tensor([0, 2, 4], device=path["device"])
        return (
            CacheIndex(positions.view(1, 4), cu_seqlens=offsets)
            if packed
            else CacheIndex(positions)
        )

    caches = make_caches(path)
    run(caches, index_of([0, 1], [-1, -1]))
    run(caches[:behind] + caches[behind + 1 :], index_of([-1, -1], [0, 1]))
    before, screened = [x for cache in caches for x in contents(cache)], []
    with pytest.raises(IndexError, match="sequence 1 needed"):
        (
            screened.extend(screen_index(index_of([2, 3], [2, -1]), caches)),
            [x.check() for x in caches],
        )
    assert all(map(torch.equal, [x for cache in caches for x in contents(cache)], before))

    if screened:  # as on a GPU
        assert screened[0].positions.flatten().tolist() == [2, 3, -1, -1]
        assert screened[1].flatten().tolist() == [False, False, True, False]
    run(caches, screen_index(index_of([2, 3], [-1, -1]), caches)[0])
    for cache in caches:
        cache.check()


def test_a_call_too_long_for_a_ring_is_refused_on_any_device(path):
    with pytest.raises(ValueError, match="takes max_length - window"):
        screen_index(torch.arange(6, device=path["device"])[None], make_caches(path))


@pytest.mark.parametrize(
    ("positions", "caches", "error", "message"),
    [
        (torch.arange(2), [KVCache(1, 2, 1, 1)], ValueError, r"\[batch, time\]"),
        (torch.arange(2)[None], [], ValueError, "caches is empty"),
        (torch.arange(2)[None], [None], TypeError, "must hold KVCaches"),
    ],
)
def test_bad_arguments(positions, caches, error, message):
    with pytest.raises(error, match=message):
        screen_index(positions, caches)


def test_bad_offsets_flag_every_token(like_cuda):
    index = CacheIndex(torch.tensor([[0, 1, 0, -1]]), cu_seqlens=torch.tensor([0, 3, 2]))
    _, refused = screen_index(index, [KVCache(2, 8, 1, 16)])
    assert refused.tolist() == [[True, True, True, False]]
