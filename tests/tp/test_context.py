import asyncio
import threading

import pytest
import torch

import shardmesh as sm
from shardmesh import TensorParallel


def test_outside_any_context():
    assert TensorParallel.try_current() is None
    assert not TensorParallel.is_active()
    with pytest.raises(RuntimeError, match="No TensorParallel context"):
        TensorParallel.current()
    with pytest.raises(RuntimeError, match="No TensorParallel context"):
        sm.ColumnParallelLinear(2, 2)


def test_closing_closes_only_the_groups_that_it_made(ranks):
    def run(world):
        with TensorParallel(world) as outer:
            assert (outer.rank, outer.size, outer.group) == (world.rank, 4, world)
            with TensorParallel(size=2) as inner:
                assert TensorParallel.current() is inner
                total = inner.group.all_reduce(torch.tensor(world.rank)).item()
            assert TensorParallel.current() is outer
            ends = outer.create_group([0, 3])
            assert ends.is_member == (world.rank in (0, 3))
        assert inner.group.closed and ends.closed == ends.is_member and not world.closed
        assert not TensorParallel.is_active()
        inner.close()
        with pytest.raises(RuntimeError, match="closed"), inner:
            pass
        return total

    assert ranks(run, 4) == [1, 1, 5, 5]


def test_an_exception_restores_the_outer_context(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"dp": 2, "tp": 2})
        with TensorParallel(mesh["tp"]) as outer:
            with pytest.raises(KeyError), TensorParallel(world):
                raise KeyError
            assert TensorParallel.current() is outer
        return outer.group.ranks

    assert ranks(run, 4) == [(0, 1), (0, 1), (2, 3), (2, 3)]


def test_each_thread_and_task_has_its_own(ranks):
    async def hold(world):
        with TensorParallel(world) as mine:
            await asyncio.sleep(0)
            return TensorParallel.current() is mine

    async def both(world):
        return await asyncio.gather(hold(world), hold(world))

    def run(world):
        seen = []
        with TensorParallel(world):
            thread = threading.Thread(target=lambda: seen.append(TensorParallel.is_active()))
            thread.start()
            thread.join()
        return seen, asyncio.run(both(world))

    assert ranks(run, 1) == [([False], [True, True])]


def test_blocks_that_end_out_of_order(ranks):
    def hold(world):
        with TensorParallel(world):
            yield

    def run(world):
        next(generator := hold(world))
        with TensorParallel(world) as mine:
            generator.close()
            assert TensorParallel.current() is mine
        assert not TensorParallel.is_active()

    ranks(run, 1)


def test_bad_arguments(ranks):
    def run(world):
        with pytest.raises(ValueError, match="does not divide the 4 ranks"):
            TensorParallel(size=3)
        with pytest.raises(ValueError, match="not both"):
            TensorParallel(world, size=2)
        with pytest.raises(ValueError, match="one axis"):
            TensorParallel(sm.DeviceMesh((2, 2)))
        with pytest.raises(TypeError, match="not on 2"):
            TensorParallel(2)
        for rank in (-1, 4):
            with pytest.raises(ValueError, match="0 to 3"):
                TensorParallel(world).run_on(rank, int)

    ranks(run, 4)


def test_run_on(ranks):
    def run(world):
        tp = TensorParallel(world)
        return tp.run_on(2, lambda: "two"), tp.run_on_main(lambda: "main"), tp.run_on_all(lambda: tp.rank)

    assert ranks(run, 3) == [(None, "main", 0), (None, None, 1), ("two", None, 2)]


def test_an_exception_in_run_on_all_reaches_every_rank(ranks):
    def run(world):
        with pytest.raises(ZeroDivisionError):
            TensorParallel(world).run_on_all(lambda: 1 / (world.rank - 1))
        return world.all_reduce(torch.tensor(1)).item()

    assert ranks(run, 3) == [3, 3, 3]


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_coroutine_functions(ranks, backend):
    async def main(tp):
        async def invert():
            await asyncio.sleep(0)
            return 1 / tp.rank

        async def name():
            return tp.rank

        with pytest.raises(ZeroDivisionError):
            await tp.run_on_all(invert)
        return await tp.run_on(1, invert), await tp.run_on_main(name), await tp.run_on_all(name)

    assert ranks(lambda world: asyncio.run(main(TensorParallel(world))), 2, backend=backend) == [
        (None, 0, 0),
        (1, None, 1),
    ]
