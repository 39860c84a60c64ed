"""Reason about task files with Z3.

`search` looks for steps that reach a goal, and replays them through the real rules. `induction`
shows that no steps do. Both ask `conversation` what a step does, which asks `translation`.
"""
