"""Random state in a call: one for the ranks that take one batch, and another for each batch.

Note [Forking]
A recomputation must fork the generators exactly where its first run did. So the decision depends only on what
checkpointing restores: a call forks them unless they are forked already.
"""

import contextlib
import json
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from shardmesh._random import random_state, set_random_state
from shardmesh._torch.autograd import is_plain_inference
from shardmesh.comm import Group
from shardmesh.comm.agreement import broadcast_json
from shardmesh.parallel.entry import Call, Stage, Step
from shardmesh.tensor.generators import forked, is_forked


class RandomState:
    """The default generators' states: PyTorch's on the CPU and `device`, and with `python` Python's and NumPy's."""

    def __init__(self, device: torch.device | None, python: bool = False) -> None:
        self._gpus = [device] if device is not None and device.type == "cuda" else []
        self._state = random_state(self._gpus, python)

    def hash(self) -> int:
        """31 bits that are the same in every process with this state."""
        digest = xxhash.xxh32()
        digest.update(json.dumps(self._state, default=lambda array: digest.update(np.asarray(array).data)).encode())
        return digest.intdigest() >> 1

    def adopt_first(self, group: Group) -> None:
        """Gives every rank's generators the first rank's state."""
        mine = json.loads(json.dumps(self._state, default=lambda array: array.tolist()))
        first: dict[str, Any] = broadcast_json(group, "random state", mine)
        for name in ("torch", "cuda"):
            first[name] = first[name] and torch.tensor(first[name], dtype=torch.uint8, device="cpu")
        if "python" in first:
            first["python"][1] = np.array(first["python"][1])
        set_random_state(first, self._gpus)


class OwnDropout(Step):
    """Gives the ranks with batch number `data_rank` dropout masks of their own, even if all are seeded alike."""

    stage = Stage.DROPOUT

    def __init__(self, data_rank: int) -> None:
        self._data_rank = data_rank
        self._parts: dict[nn.Module, list[nn.Module]] = {}

    def enter(self, call: Call) -> None:
        module = call.module
        if module not in self._parts:
            self._parts[module] = list(module.modules())
        if call.is_generate or is_forked() or not any(map(attrgetter("training"), self._parts[module])):
            return
        # Training the whole model always takes its draw, so ranks on different paths keep their generators alike.
        always = call.is_model and call.outer is None and module.training and not is_plain_inference()
        call.enter_context((forked if always else _forked_if_used)(self._data_rank, call.device or torch.device("cpu")))


@contextlib.contextmanager
def _forked_if_used(coordinate: int, device: torch.device) -> Iterator[None]:
    """A call that draws nothing leaves no trace in the generators, so one rank may make it alone."""
    before = torch.get_rng_state()
    with forked(coordinate, device):
        start = RandomState(device).hash()
        yield
        unused = RandomState(device).hash() == start
    if unused:
        torch.set_rng_state(before)
