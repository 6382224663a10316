"""Tells torch.distributed of the backend "shardmesh".

`import torch` runs this as an entry point, in every program, so it loads nothing until the backend is asked for. It may
be reached while torch or shardmesh is half imported, so it has no imports at the top.
"""


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        from shardmesh._torch.distributed import register_backend

        register_backend("shardmesh", _create)


def _create(options: object, backend_options: object) -> object:
    from shardmesh.integrations.torch_backend import create

    return create(options, backend_options)
