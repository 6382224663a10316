"""Random meshes, shapes and placements."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import shardmesh as sm

meshes = st.sampled_from([(1,), (2,), (3,), (4,), (2, 2), (3, 2), (1, 3), (2, 1, 2), (2, 2, 2)])


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def shapes(smallest=0, dims=(0, 3)):
    return st.lists(st.integers(smallest, 7), min_size=dims[0], max_size=dims[1]).map(tuple)


def placements(mesh, ndim, reductions=("sum",)):
    def on_axis(ranks):
        options = [st.just(sm.Replicate()), *([st.sampled_from(reductions).map(sm.Partial)] if reductions else [])]
        sizes = st.none() | st.lists(st.integers(0, 3), min_size=ranks, max_size=ranks).filter(any)
        segments = st.sampled_from([None, None, (1, 1), (2, 1, 1)])
        if ndim:
            dims = st.integers(-ndim, ndim - 1)
            fancy = st.builds(sm.Shard, dims, sizes, segments, depth=st.integers(0, 1))
            options = [st.builds(sm.Shard, dims), fancy, *options]
        return st.one_of(options)

    return st.tuples(*map(on_axis, mesh))
