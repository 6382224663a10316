"""Context parallelism: each rank computes some positions of the sequence.

This package only cuts the sequence where it enters the model. From there on activations are DTensors, whose rules keep
any model right, and FSDP stores the weights.
"""
