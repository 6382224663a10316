"""Tensor parallelism: `finding` and `plan` decide where weights lie, and `apply` puts them there."""

from shardmesh.tp.apply import parallelize
from shardmesh.tp.context import TensorParallel
from shardmesh.tp.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from shardmesh.tp.plan import TensorParallelPlan

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "TensorParallel",
    "TensorParallelPlan",
    "VocabParallelEmbedding",
    "parallelize",
]
