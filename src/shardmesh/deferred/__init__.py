"""Tensors whose values are computed later, and then only as far as a rank needs them.

`graph` records operators on meta tensors, and computes any part of a result. It has two users: `empty_init` records
constructors, and `lazy` records what transformers does to weights that lie in files.
"""

from shardmesh.deferred.empty import empty_init, materialize

__all__ = ["empty_init", "materialize"]
