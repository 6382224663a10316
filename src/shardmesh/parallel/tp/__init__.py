"""Tensor parallelism: `finding` and `plan` decide where weights lie, and `apply` puts them there."""

from shardmesh.parallel.tp.apply import parallelize
from shardmesh.parallel.tp.context import TensorParallel
from shardmesh.parallel.tp.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from shardmesh.parallel.tp.plan import TensorParallelPlan

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "TensorParallel",
    "TensorParallelPlan",
    "VocabParallelEmbedding",
    "parallelize",
]
