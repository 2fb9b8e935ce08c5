"""A plug-in for each trainer: `trl`, `trl_harness`, `verl`, `slime` and `skyrl`. docs/trainers.md shows how to name it.

Each takes settings: the flags of `Server.start`, and the options of `Server.run` that shape a task.
"""
