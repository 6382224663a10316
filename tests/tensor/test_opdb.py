"""A seeded part of PyTorch's operator database. `make opdb` runs all of it."""

import random

import pytest


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(4))
def test_operator_database(part):
    from tests.tensor import opdb  # Importing it takes seconds, which collection should not.

    entries = opdb.entries()
    names = random.Random(0).sample(sorted(entries), 120)[part::4]
    outcomes = {name: opdb.check(entries[name], limit=3) for name in names}
    assert {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict != "right"} == {}
