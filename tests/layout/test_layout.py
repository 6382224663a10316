import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardmesh as sm
from tests.layout.strategies import meshes, placements, seeded, shapes


@seeded(60)
@given(st.data(), meshes, shapes())
def test_first_replicas_cover_every_element_once(ranks, data, grid, shape):
    chosen = data.draw(placements(grid, len(shape), reductions=()))

    def run(world):
        layout, count = sm.Layout(sm.DeviceMesh(grid), chosen, shape), torch.zeros(shape)
        assert sm.Layout(layout.mesh, layout.placements, shape) is layout
        assert sum(count[box].numel() for box, _ in layout.pieces()) == layout.local_shape.numel()
        for coords in filter(layout.is_first_replica, itertools.product(*map(range, grid))):
            for box, _ in layout.pieces(coords):
                count[box] += 1
        assert count.eq(1).all()

    ranks(run, math.prod(grid))


def test_splits(ranks):
    def run(world):
        line, grid = sm.DeviceMesh(), sm.DeviceMesh((2, 2))
        return (
            sm.Layout(line, [sm.Shard(0)], [6]).spans(0),
            sm.Layout(line, [sm.Shard(0, sizes=(2, 0, 1, 1))], [8]).spans(0),
            sm.Layout(line, [sm.Shard(0, segments=(2, 1))], [12]).spans(0),
            sm.Layout(grid, [sm.Shard(0), sm.Shard(0)], [7]).spans(0),
            sm.Layout(grid, [sm.Shard(0, depth=1), sm.Shard(0)], [7]).spans(0),
        )

    results = ranks(run, 4)
    assert results[1] == ([(2, 4)], [], [(2, 4), (9, 10)], [(2, 4)], [(4, 6)])
    assert results[2] == ([(4, 5)], [(4, 6)], [(4, 6), (10, 11)], [(4, 6)], [(2, 4)])


def test_meshes(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"dp": -1, "tp": 2})
        assert (mesh.shape, mesh.names, mesh.ndim, mesh.size) == ((3, 2), ("dp", "tp"), 2, 6)
        assert mesh["dp", "tp"] is mesh and mesh["tp"].group() is mesh.group("tp")
        for wrong, message in [({"a": 4}, "4 places, but there are 6"), ((4, -1), "6 is not a multiple of 4")]:
            with pytest.raises(ValueError, match=message):
                sm.DeviceMesh(wrong)
        with pytest.raises(ValueError, match="no axis 'pp'"):
            mesh["pp"]
        return mesh.coords, mesh["dp"].ranks, mesh.group("tp").ranks

    assert ranks(run, 6)[3] == ((1, 1), (1, 3, 5), (2, 3))
