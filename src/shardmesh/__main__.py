"""`python -m shardmesh`, which is also how torchrun starts the command."""

import sys

from shardmesh.cli import main

sys.exit(main())
