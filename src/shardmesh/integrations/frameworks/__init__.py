"""Plug-ins for Trainer, accelerate, Lightning and Fabric. Each file imports its framework, so this one imports none.

Note [Data ranks]
A framework knows only data parallelism. So wherever it counts, splits or gathers by process, it is given the mesh's
data ranks, and the ranks that take one batch look like one process to it. Only "who is the main process" and barriers
still refer to the whole job.
"""
