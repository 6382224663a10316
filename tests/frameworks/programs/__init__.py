"""Programs as users write them. Each takes a mesh, or None for the framework alone, and keeps the global batch."""

import os

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", TOKENIZERS_PARALLELISM="false")
