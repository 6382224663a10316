"""Starting ranks on this machine.

`spawning` is the public call. `processes` runs in the caller and starts `launcher`, a process that starts the ranks.
`pickling` carries functions, results and exceptions between them.
"""
