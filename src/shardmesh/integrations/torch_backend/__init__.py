"""`init_process_group("shardmesh")`: PyTorch's own distributed programs on our transports, with our checks."""

from typing import Any

import torch.distributed as dist
import xxhash

from shardmesh.comm import job, registry
from shardmesh.comm.config import CommunicationConfig
from shardmesh.integrations.torch_backend.process_group import ProcessGroup


def create(options: Any, transport: Any) -> ProcessGroup:
    """Makes the default group, or one of `new_group`. `transport` is the caller's `pg_options`."""
    ranks = options.global_ranks_in_group
    # After destroy_process_group, the same name may stand for other ranks, whose keys must not meet the old ones.
    store = dist.PrefixStore(xxhash.xxh3_64_hexdigest(f"{options.group_size} {ranks}".encode()), options.store)
    config = CommunicationConfig(timeout=options.timeout.total_seconds())
    backend = registry.resolve(transport) if isinstance(transport, str) else None
    name = f"default{ranks or ''}"
    group = job.connect(store, options.group_rank, options.group_size, backend, config, name, ranks)
    return ProcessGroup(options.store, group)
