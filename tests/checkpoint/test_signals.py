"""A seeded part of `make signals`."""

from tests.checkpoint import signals


def test_a_save_on_a_signal_leaves_a_whole_checkpoint(ranks, tmp_path):
    assert signals.run(ranks, tmp_path, [seed for seed in range(16) if seed % 4 < 3]).total() == 12
