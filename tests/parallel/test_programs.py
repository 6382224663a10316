"""A seeded part of `make programs`."""

import pytest

from tests.parallel import programs


@pytest.mark.parametrize(("backend", "seeds"), [("simulated", range(24)), ("shm", range(24, 40))])
def test_random_programs_give_the_reference_or_an_error_on_every_rank(ranks, backend, seeds, tmp_path):
    outcomes = {programs.check(ranks, seed, backend, tmp_path) for seed in seeds}
    assert outcomes == {"reference", "error on every rank"}
