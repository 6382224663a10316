"""`shardmesh plan`: the estimates for each mesh, as tables or JSON."""

import argparse
import dataclasses
import json

import torch
from rich.console import Console
from rich.table import Table

from shardmesh.cli.common import Refusal, mesh_shape, model_class, open_config, opening
from shardmesh.cli.estimate import Estimate, estimate

_LARGEST_TP = 16
_ROWS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state (AdamW)",
    "gathered": "gathered units",
    "reducing": "whole gradients on their way",
    "memory": "memory per rank",
    "sent_weights": "gathering weights",
    "sent_gradients": "averaging gradients",
    "sent_activations": "tensor parallelism",
    "sent_attention": "context parallelism",
    "sent_tokens": "expert parallelism",
    "sent": "sent per rank each step",
}
LEFT_OUT = (
    "Left out: activations, buffers, the optimizer's temporaries, the allocator's slack, and the runtime itself. "
    "Figures are for the fullest rank, FSDP's default settings, and ranks that gather over a network or between GPUs. "
    "CPU ranks on one host share their weights: they hold no gathered units, and send nothing to gather them."
)


def run(args: argparse.Namespace) -> None:
    mesh_shape(args.ranks, args)
    ranks = args.ranks // (args.cp * args.ep)
    dtype, compute_dtype = getattr(torch, args.dtype), getattr(torch, args.compute_dtype or args.dtype)
    config = open_config(args.model)
    with opening(args.model), torch.device("meta"):
        model = model_class(config)(config).to(dtype)
    estimates = {}
    for tp in sorted({args.tp, *(tp for tp in range(1, _LARGEST_TP + 1) if ranks % tp == 0)}):
        try:
            estimates[tp] = estimate(model, ranks // tp, tp, compute_dtype, args.tokens, args.cp, args.ep)
        except ValueError as error:  # nothing for tensor parallelism to split
            if tp == args.tp:
                raise Refusal(str(error)) from None
    meshes = [_facts(each, args.memory) for each in estimates.values()]
    facts = {
        "model": args.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        **{name: getattr(args, name) for name in ("ranks", "dtype", "tokens")},
        "compute_dtype": args.compute_dtype or args.dtype,
        "memory_limit": args.memory,
        "plan": _facts(estimates[args.tp], args.memory),
        "meshes": meshes,
        "left_out": LEFT_OUT,
    }
    print(json.dumps(facts, indent=2)) if args.json else _show(facts)


def _facts(each: Estimate, limit: int | None) -> dict:
    fits = None if limit is None else each.memory <= limit
    return {**dataclasses.asdict(each), "memory": each.memory, "sent": each.sent, "fits": fits}


def _show(facts: dict) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    plan, limit = facts["plan"], facts["memory_limit"]
    title = f"{facts['model']}: {facts['parameters']:,} parameters in {facts['dtype']}"
    others = "".join(f" × {axis}={plan[axis]}" for axis in ("ep", "cp") if plan[axis] > 1)
    console.print(f"{title}, on dp={plan['dp']}{others} × tp={plan['tp']}\n", soft_wrap=True)
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify="right")
    for key, name in _ROWS.items():
        if (key, 1) in (("sent_attention", plan["cp"]), ("sent_tokens", plan["ep"])):
            continue
        total = key in ("memory", "sent")
        table.add_row(name if total else f"  {name}", _bytes(plan[key]), style="bold" if total else None)
    console.print(table, "")
    table = Table(box=None, pad_edge=False)
    for name in ("dp", "tp", "memory per rank", "sent each step", *([f"fits in {_bytes(limit)}"] if limit else [])):
        table.add_column(name, justify="right")
    for mesh in facts["meshes"]:
        cells = str(mesh["dp"]), str(mesh["tp"]), _bytes(mesh["memory"]), _bytes(mesh["sent"])
        table.add_row(*cells, *(["yes" if mesh["fits"] else "no"] if limit else []))
    console.print(table, "")
    if limit and not any(mesh["fits"] for mesh in facts["meshes"]):
        console.print("No mesh fits. Use more ranks, or a smaller --dtype.")
    console.print(
        f"{'Each' if others else 'Tensor'} parallelism's traffic is for {facts['tokens']:,} tokens. {LEFT_OUT}"
    )


def _bytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
