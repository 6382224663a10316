"""Makes sure that ranks built the same model, and start from the first rank's values."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardmesh._torch.tensor import inner_tensors
from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, extremes
from shardmesh.parallel.peers import facts_differ, hash_of
from shardmesh.tensor import checksum
from shardmesh.tensor.fingerprints import dense_parts


def require_same_model(group: Group, label: str, facts: Mapping[str, str]) -> None:
    """Raises on every rank unless all state the same facts about their model, in the same order."""
    least, greatest = extremes(group, label, [hash_of(list(facts.items()))])
    if least != greatest:
        seen = all_gather_json(group, label, {**facts, "the order of the names": f"{hash_of(list(facts))}"})
        remedy = "Build the same model, with the same settings, on every rank."
        raise facts_differ(group, "ranks", label, seen, "models", remedy)


def names_that_differ(group: Group, label: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """Which of these plain tensors are not the same on all ranks. Their shapes must be."""
    require_same_model(group, label, {name: f"shape {list(x.shape)}" for name, x in tensors.items()})
    sums = [hash(tuple(int(checksum(part)) for part in dense_parts(x))) % 2**31 for x in tensors.values()]
    least, greatest = extremes(group, label, sums) if sums else ([], [])
    return [name for name, low, high in zip(tensors, least, greatest) if low != high]


def adopt_first(group: Group, label: str, tensor: Tensor) -> None:
    """Gives a plain tensor the first rank's values, in place."""
    if (inner := inner_tensors(tensor)) is not None:
        for part in inner:
            adopt_first(group, label, part)
    elif tensor.layout is torch.strided:
        first = group.broadcast(tensor.detach(), label=label)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.is_contiguous():
                tensor.copy_(first)
            else:  # An expanded buffer, such as position ids, cannot be written.
                tensor.set_(first.clone())  # type: ignore[call-overload]
