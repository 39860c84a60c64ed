"""Ask Z3's Horn solver for an invariant, in a process of its own, since it can crash."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache

import z3

_REWRITINGS = ("fp.xform.slice", "fp.xform.inline_eager", "fp.xform.inline_linear")
_SHARE_FOR_LATEST = 0.1
_latest: list[z3.ModelRef] = []
"""In the solver's process, the invariant that was found last."""


def milliseconds_until(deadline: float) -> int:
    return max(1, int((deadline - time.monotonic()) * 1000))


def is_impossible(conditions: list[z3.BoolRef], deadline: float) -> bool:
    solver = z3.SimpleSolver()
    solver.set(timeout=milliseconds_until(deadline))
    solver.add(conditions)
    return bool(solver.check() == z3.unsat)


def have_solution(clauses: list[z3.BoolRef], deadline: float) -> bool:
    """Return whether an invariant was found that makes all the clauses true."""
    (problem := z3.SolverFor("HORN")).add(clauses)
    try:
        seconds = deadline - time.monotonic()
        return _worker().submit(_solve, problem.sexpr(), seconds).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        return False


@cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _end_with_parent)


def _end_with_parent() -> None:
    """Or a parent that is killed would leave it waiting for work for ever."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _solve(problem: str, seconds: float) -> bool:
    """Have an invariant found, and then check it with the ordinary solver."""
    deadline, clauses = time.monotonic() + seconds, z3.parse_smt2_string(problem)
    # A problem is often a variant of the one before, whose invariant will do again.
    soon = time.monotonic() + seconds * _SHARE_FOR_LATEST
    if any(_satisfies(model, clauses, soon) for model in _latest):
        return True
    (solver := z3.SolverFor("HORN")).add(clauses)
    # Its rewriting would leave quantifiers in the invariant, which then cannot be checked.
    solver.set(**dict.fromkeys(_REWRITINGS, False), timeout=milliseconds_until(deadline))
    if solver.check() != z3.sat:
        return False
    _latest[:] = [solver.model()]
    return _satisfies(_latest[0], clauses, deadline)


def _satisfies(model: z3.ModelRef, clauses: z3.AstVector, deadline: float) -> bool:
    return all(is_impossible([z3.Not(model.eval(_for_any(x)))], deadline) for x in clauses)


def _for_any(clause: z3.BoolRef) -> z3.BoolRef:
    if not z3.is_quantifier(clause):
        return clause
    values = [z3.FreshConst(clause.var_sort(place)) for place in range(clause.num_vars())]
    return z3.substitute_vars(clause.body(), *reversed(values))
