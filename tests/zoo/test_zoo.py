"""A seeded part of the sweep over transformers' causal language models. `make zoo` runs all of it."""

import random

import pytest

import shardmesh as sm
from tests.zoo import columns
from tests.zoo.columns import COLUMNS, Cell, Verdict, judge, reference_for
from tests.zoo.shrinking import NAMES, build

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", random.Random(0).sample(NAMES, 5))
def test_every_column_is_right(name):
    with reference_for(build(name)) as reference:
        cells = {title: judge(reference, column) for title, column in COLUMNS.items()}
    assert cells == dict.fromkeys(COLUMNS, Cell(Verdict.RIGHT))


FAULTS = {
    Verdict.WRONG: lambda model, mesh: model.lm_head.weight.register_hook(lambda gradient: 1.01 * gradient),
    Verdict.REFUSED: lambda model, mesh: sm.parallelize(model, mesh, {"absent": "colwise"}),
    Verdict.CRASHED: lambda model, mesh: 1 / mesh.coords[0],
}


@pytest.mark.parametrize("verdict", FAULTS)
def test_a_fault_gets_its_verdict(monkeypatch, verdict):
    def faulty(model, mesh, shard=columns.shard):
        model = shard(model, mesh)
        FAULTS[verdict](model, mesh)
        return model

    monkeypatch.setattr(columns, "shard", faulty)
    with reference_for(build("llama")) as reference:
        assert judge(reference, COLUMNS["fsdp"]).verdict is verdict
