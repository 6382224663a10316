"""The state of the default random generators: PyTorch's on the CPU and on GPUs, Python's and NumPy's."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Gpus = Sequence[torch.device | int | str]


def random_state(gpus: Gpus = ("cuda",), python: bool = True) -> dict[str, Any]:
    """The states, in the form that checkpoints store. `python` includes those of `random` and NumPy.

    The states of several `gpus` lie end to end. Asking for them never initialises CUDA.
    """
    cuda = [torch.cuda.get_rng_state(gpu) for gpu in gpus] if torch.cuda.is_initialized() else []
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "cuda": torch.cat(cuda) if cuda else None}
    if python:
        version, words, gaussian = random.getstate()
        state["python"] = [version, np.array(words, dtype=np.int64), gaussian]
        state["numpy"] = np.random.get_state(legacy=False)
    return state


def set_random_state(state: dict[str, Any], gpus: Gpus = ("cuda",)) -> None:
    """Restores what `random_state` gave for as many `gpus`. Without a GPU their states are ignored."""
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        for gpu, part in zip(gpus, state["cuda"].chunk(len(gpus))):
            torch.cuda.set_rng_state(part.clone(), gpu)
    if "python" in state:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(state["numpy"])
