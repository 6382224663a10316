"""DTensor against PyTorch's operator database: `python -m tests.tensor.opdb [--part 1/4] [NAME ...]`.

Every float64 sample of an entry runs on 3 ranks once for each dimension, with all its tensors sharded along that
dimension, and once with its first tensor a partial sum. So do its method and in-place spellings. Values, gradients and
the operands afterwards must be those of one process.
"""

import argparse
import collections
import gc
import itertools
import random
import sys
import warnings
from typing import NamedTuple

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import shardmesh as sm
from shardmesh._nested import map_tensors, tensors_in
from shardmesh.tensor import shard_as, wrap
from tests.tensor.parity import P, R, S, values

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
STRIDE_DEPENDENT = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_"}
# Elements in one sample. A few have millions, and would take longer than all the others together.
LARGEST = 500_000
VERDICTS = ("right", "refused", "wrong", "hung")


class Outcome(NamedTuple):
    verdict: str
    gathered: bool
    runs: int
    detail: str


def entries():
    found = {
        op.full_name: op for op in op_db if torch.float64 in op.supported_dtypes("cpu") and "jiterator" not in op.name
    }  # That is for GPUs alone.
    return {name: op for name, op in found.items() if op.name not in UNINITIALISED | STRIDE_DEPENDENT}


def _call(fn, arguments, place, in_place=False):
    """The results, the operands afterwards, and the gradients."""
    leaves = []

    def leaf(x):
        if x.layout != torch.strided:
            return x
        leaves.append(place(x.detach().clone(), len(leaves)).requires_grad_(x.requires_grad))
        return leaves[-1]

    first, args, kwargs = map_tensors(leaf, arguments)
    torch.default_generator.manual_seed(0)  # `torch.manual_seed` takes a stack trace for each kind of device.
    with sm.comm.record() as calls:
        result = fn(first.clone() if in_place else first, *args, **kwargs)
    outputs = [y for y in tensors_in([result], {}) if y.requires_grad and y.layout == torch.strided]
    inputs, gradients = [x for x in leaves if x.requires_grad], ()
    if outputs and inputs:
        # Autograd refuses a loss that depends on the phases that a decomposition happens to choose.
        outputs = [y.abs().square() if y.is_complex() and fn is torch.linalg.eig else y for y in outputs]
        seeds = [values(*y.shape, seed=i).to(y.dtype) for i, y in enumerate(outputs)]
        gradients = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    gathered = any(c.name == "all_gather" and c.label.endswith("(fallback)") for c in calls)
    return map_tensors(_settled, (result, leaves, gradients)), gathered


def _settled(x):
    return x.detach().reduced() if isinstance(x, sm.DTensor) else x.detach()


def _compare(actual, expected):
    """Each rank checks its own shards, which covers every element of every replica and needs no collective."""
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected), f"{actual} is not like {expected}"
        for pair in zip(actual, expected):
            _compare(*pair)
        return
    if isinstance(actual, sm.DTensor) and isinstance(expected, torch.Tensor):
        assert actual.shape == expected.shape, f"the shape is {actual.shape}, not {expected.shape}"
        actual, expected = actual.to_local(), shard_as(expected, actual.sharding, "expected")
    dense = all(type(x) is torch.Tensor and x.layout == torch.strided for x in (actual, expected))
    if not (dense and actual.dtype == expected.dtype == torch.float64 and torch.equal(actual, expected)):
        assert_close(actual, expected, equal_nan=True)


def _placer(mesh, dim):
    """Sample sizes such as 3 and 9 divide by 3, so those are split in other proportions."""

    def place(x, position):
        if dim is None and position == 0 and x.is_floating_point():
            return wrap(x.where(~x.isfinite(), x * (1, -1, 1)[mesh.coords[0]]), sm.Layout(mesh, [P], x.shape))
        at = (dim or 0) % max(x.ndim, 1)
        layout = sm.Layout(mesh, [S(at, None if x.shape[at] % 3 else (3, 1, 2)) if x.ndim else R], x.shape)
        return wrap(shard_as(x, layout, "sample").clone(), layout)

    return place


def _rank(world, cases):
    mesh, runs, gathered, refusal = sm.DeviceMesh(), 0, False, ""
    for fn, in_place, arguments, expected, dims, text in cases:
        for dim in dims:
            runs += 1
            where = f"{'partial' if dim is None else f'dim {dim}'}{', in place' * in_place}, {text}"
            try:
                actual, fell_back = _call(fn, arguments, _placer(mesh, dim), in_place)
            except sm.CommunicationError as error:
                return Outcome("hung", gathered, runs, f"{where}: {error}")
            except Exception as error:
                refusal = refusal or f"{where}: {type(error).__name__}: {error}"
                continue
            gathered |= fell_back
            try:
                _compare(actual, expected)
            except (AssertionError, TypeError) as error:
                return Outcome("wrong", gathered, runs, f"{where}: {error}")
    return Outcome("refused" if refusal else "right", gathered, runs, refusal)


def _summary(arguments):
    return map_tensors(lambda x: f"T{list(x.shape)}", arguments)


def check(op, limit=None):
    """The verdict on one entry, from all its samples or a seeded choice of them."""
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd))
    samples = [s for s in samples if sum(x.numel() for x in tensors_in([s.input, s.args], {})) <= LARGEST]
    if limit and len(samples) > limit:
        samples = random.Random(0).sample(samples, limit)
    cases = []
    for index, sample in enumerate(samples):
        arguments = (sample.input, sample.args, sample.kwargs)
        ndim = max((x.ndim for x in tensors_in(arguments[:2], sample.kwargs)), default=0)
        for fn, in_place in ((op.op, False), (op.method_variant, False), (op.inplace_variant, True)):
            if fn is None:
                continue
            try:
                expected, _ = _call(fn, arguments, lambda x, _: x, in_place)
            except Exception:  # PyTorch itself cannot run this spelling of the sample, or differentiate it.
                if in_place or fn is not op.op:
                    continue
                arguments = map_tensors(torch.Tensor.detach, arguments)
                expected, _ = _call(fn, arguments, lambda x, _: x)
            dims = [*range(max(ndim, 1)), None]
            dims = dims if fn is op.op else [dims[index % len(dims)]]
            cases.append((fn, in_place, arguments, expected, dims, f"sample {index} {_summary(arguments)}"))
    outcomes = sm.spawn(_rank, 3, cases, backend="simulated")
    worst = max(outcomes, key=lambda outcome: (outcome.verdict == "wrong", VERDICTS.index(outcome.verdict)))
    if worst.verdict == "hung":
        return worst._replace(detail=" | ".join(outcome.detail for outcome in outcomes))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--part", default="1/1", help="run every Nth entry, as in 2/4")
    parser.add_argument("--samples", type=int, help="at most this many samples of each entry")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    part, parts = map(int, options.part.split("/"))
    table, counts = entries(), collections.Counter()
    gc.freeze()  # The database is large, and every full collection would walk it.
    for name in itertools.islice(options.names or table, part - 1, None, parts):
        outcome = check(table[name], options.samples)
        counts.update({"entries": 1, outcome.verdict: 1, "runs": outcome.runs})
        counts["right with no fallback gather"] += outcome.verdict == "right" and not outcome.gathered
        if outcome.verdict != "right":
            print(f"{outcome.verdict} {name}: {' '.join(outcome.detail.split())[:700]}", flush=True)
    print(", ".join(f"{name}: {counts[name]}" for name in dict.fromkeys(["entries", *VERDICTS, *counts])))
    sys.exit(counts["wrong"] > 0 or counts["hung"] > 0 or counts["right"] < 0.98 * counts["entries"])


if __name__ == "__main__":
    main()
