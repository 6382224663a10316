"""CPU tensors over TCP, by way of Gloo: `links` connects, `wire` checks, `gloo` and `hierarchical` do collectives."""
