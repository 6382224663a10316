"""The transports between hosts.

For CPU tensors, from the bottom up: `listener` accepts a process's connections, `links` are the streams between two
ranks, and `peers` tells a group who has gone. `wire` waits on those and explains failures, and `headers` compares calls
along a `tree` of them. `connect` moves large tensors through Gloo. `gloo` and `hierarchical` do the collectives.

`nccl` does them for GPU tensors.
"""
