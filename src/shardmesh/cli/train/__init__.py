"""`shardmesh train`: trains a language model on a text or on conversations, sharded over several ranks.

It is also the main example, since it uses shardmesh through the public API. Begin with `loop`.
"""

from shardmesh.cli.train.command import run

__all__ = ["run"]
