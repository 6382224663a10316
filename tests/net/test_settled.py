"""Collectives that an earlier exchange has settled."""

import pytest
import torch

from shardmesh.errors import PeerLostError, RankMismatchError
from tests.comm.test_conformance import everyone, same
from tests.net.support import on_hosts


@pytest.mark.parametrize("hosts", ["aaaa", "abcd", "aabb"])
def test_settled_calls_mix_with_others_and_name_a_rank_that_leaves(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group:
            settled = group.settled()
            for length in (8, 8, 400_000, 400_000):
                parts = everyone(group, (length,))
                handle = settled.all_gather(parts[group.rank], async_op=True)
                same(group.all_reduce(parts[group.rank]), sum(parts))
                same(settled.reduce_scatter(parts[group.rank]), sum(parts).chunk(4)[group.rank])
                same(handle.wait(), torch.cat(parts))
            if group.rank != 2:
                with pytest.raises(PeerLostError) as caught:
                    settled.all_gather(parts[group.rank])
                assert caught.value.peer == 2

    ranks(run, 4, backend=None)


def test_simulated_ranks_still_check_settled_calls(ranks):
    def run(world):
        with pytest.raises(RankMismatchError, match="rank 1  settled all_reduce"):
            (world.settled() if world.rank else world).all_reduce(torch.ones(2))

    ranks(run, 2)
