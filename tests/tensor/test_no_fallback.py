"""Which operators have a rule. The fallback gives right values too, so no test of values notices a rule that is lost.

`no_fallback.txt` lists the entries of PyTorch's operator database that run without the fallback's gather. After adding
a rule, rewrite it with `python -m tests.tensor.test_no_fallback`.
"""

import contextlib
import itertools
import textwrap
from pathlib import Path

import pytest
import torch

import shardmesh as sm
from shardmesh._nested import map_tensors, tensors_in
from shardmesh.tensor import shard_as, wrap

PINNED = Path(__file__).with_name("no_fallback.txt")
SAMPLES = 4
HEADER = "# Entries that need no fallback. A star marks those that need none for some of their samples."


def _samples(op):
    """The first samples that PyTorch can run, and that have something to shard."""
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float64), 200):
        arguments = (sample.input, sample.args, sample.kwargs)
        tensors = tensors_in(arguments[:2], sample.kwargs)
        if tensors and 1 < tensors[0].numel() < 50_000 and all(x.layout == torch.strided for x in tensors):
            with contextlib.suppress(RuntimeError):
                op(sample.input, *sample.args, **sample.kwargs)
                yield arguments


def _falls_back(op, arguments, mesh):
    def place(x):
        layout = sm.Layout(mesh, [sm.Shard(0) if x.ndim else sm.Replicate()], x.shape)
        return wrap(shard_as(x, layout, "sample").clone(), layout)

    first, args, kwargs = map_tensors(place, arguments)
    with sm.comm.record() as calls:
        op(first, *args, **kwargs)
    return any(call.label.endswith("(fallback)") for call in calls)


def survey():
    from tests.tensor import opdb  # Importing it takes seconds, which collection should not.

    torch.manual_seed(0)
    cases = [(name, op, list(itertools.islice(_samples(op), SAMPLES))) for name, op in opdb.entries().items()]

    def run(world):
        mesh, found = sm.DeviceMesh(), set()
        for name, op, samples in cases:
            fell_back = [_falls_back(op, arguments, mesh) for arguments in samples]
            if not all(fell_back):
                found.add(f"{name}*" if any(fell_back) else name)
        return found

    return sm.spawn(run, 2, backend="simulated")[0]


@pytest.mark.filterwarnings("ignore")
def test_the_operators_that_need_no_fallback():
    assert survey() == set(PINNED.read_text().removeprefix(HEADER).split())


if __name__ == "__main__":
    PINNED.write_text(f"{HEADER}\n{textwrap.fill(' '.join(sorted(survey())), 120)}\n")
