"""Quantised linear layers of bitsandbytes and torchao, as plain parameters that shard like any other.

A library keeps a weight's scales in attributes, or inside a tensor subclass, where nothing can shard or save them.
`take_apart` registers them and the codes as frozen parameters of the layer, which this package calls its parts, and
`put_together` gives the library its weight back. A library is imported only when a model uses it.
"""

from shardmesh.quantised import optimizers  # noqa: F401  It hooks itself into optimizers' steps.
from shardmesh.quantised.layers import put_together, taking_apart
from shardmesh.quantised.weight import QuantisedWeight

__all__ = ["QuantisedWeight", "put_together", "taking_apart"]
