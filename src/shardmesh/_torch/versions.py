"""Telling autograd that tensors were written behind its back."""

import torch

bump_versions = torch._C._increment_version
"""What `torch.autograd.graph.increment_version` calls, for half its cost. It takes an iterable of tensors."""
