"""What planning a save and a load of Llama-3-405B costs on a large cluster, with AdamW's state.

python -m benchmarks.planning [--ranks 4096 16384]

One process plays the first rank, which has the most to do. The other ranks' messages are made beforehand, since those
ranks would work at the same time. So the figures leave out the network and the disk.
"""

import argparse
import itertools
import json
import math
import time
from pathlib import Path

from benchmarks import harness
from shardmesh.checkpoint import manifest, planning
from shardmesh.checkpoint.collector import collector_paused
from shardmesh.checkpoint.tensorfile import Files

HIDDEN, INNER, KV, VOCABULARY, LAYERS = 16384, 53248, 1024, 128256, 126
BLOCK = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (HIDDEN, HIDDEN)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KV, HIDDEN)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INNER, HIDDEN)),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
    "mlp.down_proj": (HIDDEN, INNER),
}
ENDS = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
RANDOM = {"random/torch": (5056,), "random/cuda": (16,), "random/python/1": (625,), "random/numpy/state/key": (624,)}


def shapes(layers):
    return ENDS | {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in BLOCK.items()}


def held_by(rank, ranks, copies, layers=LAYERS):
    """Weights and moments are cut by rows within each copy, as FSDP does. Every rank has its own random state."""
    size, held, shares = ranks // copies, {}, {}

    def share(shape, is_cut):
        if not is_cut:
            return planning.Share(hash(shape), rank, 1, rank, list(shape), [([0] * len(shape), list(shape))])
        (rows, more), index = divmod(shape[0], size), rank % size
        start, length = index * rows + min(index, more), rows + (index < more)
        boxes = [([start, *[0] * len(shape[1:])], [length, *shape[1:]])] if length else []
        return planning.Share(hash((shape, size)), -1, ranks, rank - index, list(shape), boxes)

    def hold(key, shape, is_cut, checksum):
        if (shape, is_cut) not in shares:
            shares[shape, is_cut] = share(shape, is_cut)
        held[key] = planning.Holding(shares[shape, is_cut], "float32", 4 * math.prod(shape), False, checksum)

    for name, shape in shapes(layers).items():
        for key in (f"model/{name}.weight", *(f"optimizer/0/{name}.weight/{x}" for x in ("exp_avg", "exp_avg_sq"))):
            hold(key, shape, True, 0)
        hold(f"optimizer/0/{name}.weight/step", (), False, 1)
    for key, shape in RANDOM.items():
        hold(key, shape, False, rank + 1)
    return held


def measure(ranks, copies):
    """Seconds to plan a save, to make and check its manifest, and to find a rank's pieces in that; and its bytes."""
    first, messages = held_by(0, ranks, copies), []
    layouts = {key: layout for key, layout, *_ in planning.outline_of(first)}
    for rank in range(ranks):  # A report says the same of one layer as of all.
        held = held_by(rank, ranks, copies, layers=1)
        messages.append(json.dumps(planning.report_of(held, {k: layouts[k] for k in held if k not in RANDOM})))
    times = [time.perf_counter()]

    outline = json.loads(json.dumps(planning.outline_of(first)))
    totals = planning.votes_on(outline, first)
    totals[:, 0] *= ranks
    totals[:, 1] *= ranks
    totals[-len(RANDOM) :, 1] += 1
    common = planning.common_layouts(outline, first, totals, ranks)
    planning.report_of(first, common)
    with collector_paused():
        assignment = planning.assign(first, common, [planning.parse_report(json.loads(text)) for text in messages])
    json.loads(json.dumps(assignment.writers))
    times.append(time.perf_counter())

    entry = {"size": 10**13 // ranks, "header_size": 500_000, "table_size": 60_000}
    entry |= {"header_checksum": "0" * 16, "table_checksum": "0" * 16}
    contents = {
        "files": [{"name": manifest.data_file("0" * 16, rank, False), **entry} for rank in range(ranks)],
        "frozen_files": [None] * ranks,
        "ranks": ranks,
        "state": {
            name: [{"value": {key: {"$tensor": key} for key in first if key.startswith(name)}}]
            for name in manifest.SECTIONS
        },
        "description": {},
        "tensors": assignment.tensors,
        "tilings": assignment.tilings,
    }
    text = manifest.render(contents)
    manifest.Manifest(Path(), text, Files()).check_tensors()
    times.append(time.perf_counter())

    opened = manifest.Manifest(Path(), text, Files())
    for key, x in first.items():
        for start, shape in x.share.boxes:
            assert opened.tensor(key, 0).tiling.overlaps(tuple(slice(at, at + n) for at, n in zip(start, shape)))
    times.append(time.perf_counter())
    return [*(after - before for before, after in itertools.pairwise(times)), len(text)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4096, 16384])
    rows = []
    for ranks in parser.parse_args().ranks:
        for copies in (1, ranks // 128):
            *seconds, size = measure(ranks, copies)
            rows.append([f"{ranks} ranks, in shards of {ranks // copies}", *seconds, size / 2**20])
    header = ["", "plan a save, s", "manifest, s", "plan a load, s", "manifest, MiB"]
    harness.print_table("Llama-3-405B with AdamW", header, rows)


if __name__ == "__main__":
    main()
