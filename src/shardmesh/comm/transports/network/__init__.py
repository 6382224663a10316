"""The transports that stand on torch.distributed.

For CPU tensors `connect` opens Gloo's connections, `links` carries messages over them, `wire` checks calls and explains
failures, and `gloo` and `hierarchical` do the collectives. `nccl` does them for GPU tensors.
"""
