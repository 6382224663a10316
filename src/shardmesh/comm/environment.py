"""What a launcher's environment variables say about this rank's job: torchrun's, or those of Slurm's `srun`."""

import os
import re

_FIRST_PORT, _PORTS = 20_000, 10_000
"""Linux gives outgoing connections higher ports than these."""


def position(rank: int | None, size: int | None) -> tuple[int, int]:
    """This rank and the job's size. The environment supplies what is None."""
    if size != 1:
        _translate_srun()
    size = integer("WORLD_SIZE") if size is None else size
    if rank is None and size != 1:
        rank = integer("RANK")
    if size in (None, 1) and rank in (None, 0):
        return 0, 1
    if rank is None or size is None:
        raise ValueError(
            "a job needs both RANK and WORLD_SIZE: start it with torchrun or srun, or pass rank= and size="
        )
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} does not fit a job of size {size}: ranks are 0 to size - 1")
    return rank, size


def local_rank() -> int | None:
    """This rank's index among those of its host, if a launcher has given one."""
    index = integer("LOCAL_RANK")
    return integer("SLURM_LOCALID") if index is None else index


def integer(variable: str) -> int | None:
    text = os.environ.get(variable)
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {variable} must be an integer, not {text!r}") from None


def _translate_srun() -> None:
    """Sets those of torchrun's variables that are missing, since frameworks read them too.

    Only `srun` starts a *step*. A batch script has SLURM_NTASKS as well, but is one process.
    """
    is_step = any(f"SLURM_STEP{suffix}" in os.environ for suffix in ("_NUM_TASKS", "_NODELIST", "_ID", "ID"))
    size = integer("SLURM_STEP_NUM_TASKS") or integer("SLURM_NTASKS")
    if not is_step or size in (None, 1) or "RANK" in os.environ:
        return
    nodes = (os.environ.get(f"SLURM_{kind}NODELIST") for kind in ("STEP_", "JOB_", ""))
    # Steps that share a host at the same time, of one job or of neighbours in the queue, get different ports.
    step = (integer("SLURM_JOB_ID") or 0) * 101 + (integer("SLURM_STEP_ID") or 0)
    variables = {
        "RANK": integer("SLURM_PROCID"),
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank(),
        "MASTER_ADDR": next(map(_first_node, filter(None, nodes)), None),
        "MASTER_PORT": _FIRST_PORT + step % _PORTS,
    }
    for name, value in variables.items():
        if value is not None:
            os.environ.setdefault(name, str(value))


def _first_node(nodes: str) -> str:
    """The first host of a list in Slurm's notation: "gpu003" of "gpu[003-010,012],login1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
