"""Z3's terms, with plain Python values for constants, which are folded at once.

Most guards are constant, and Z3's own `And` and `If` take ten times as long as its C functions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import z3

Term = Any
"""A Z3 term, or a constant."""


def is_symbolic(term: Term) -> bool:
    return isinstance(term, z3.AstRef)


def as_z3(term: Term) -> Term:
    if is_symbolic(term):
        return term
    if isinstance(term, bool):
        return z3.BoolVal(term)
    return z3.RealVal(str(term)) if isinstance(term, Fraction) else z3.IntVal(term)


@dataclass(frozen=True, slots=True)
class _Kept:
    id: int
    term: Term = field(compare=False)
    """Z3 gives the id of a term that is gone to another."""


def identity(term: Term) -> object:
    """Return a key for a term or a constant."""
    return _Kept(term.get_id(), term) if is_symbolic(term) else (type(term), term)


def _joined(terms: Iterable[Term], decisive: bool, make: Callable[..., Any]) -> Term:
    kept = []
    for term in terms:
        if term is decisive:
            return decisive
        if term is not (not decisive):
            kept.append(term)
    if len(kept) < 2:
        return kept[0] if kept else not decisive
    context, array = kept[0].ctx, (z3.Ast * len(kept))(*(term.ast for term in kept))
    return z3.BoolRef(make(context.ref(), len(kept), array), context)


def all_of(*terms: Term) -> Term:
    return _joined(terms, False, z3.Z3_mk_and)


def any_of(*terms: Term) -> Term:
    return _joined(terms, True, z3.Z3_mk_or)


def negated(term: Term) -> Term:
    if not is_symbolic(term):
        return not term
    return z3.BoolRef(z3.Z3_mk_not(term.ctx.ref(), term.ast), term.ctx)


def implies(premise: Term, conclusion: Term) -> Term:
    return any_of(negated(premise), conclusion)


def as_real(term: Term) -> Term:
    if not is_symbolic(term):
        return Fraction(term)
    return term if term.is_real() else z3.ToReal(term)


def equal(one: Term, other: Term) -> Term:
    """Compare two terms of the same sort."""
    if not (is_symbolic(one) or is_symbolic(other)):
        return one == other
    one, other = as_z3(one), as_z3(other)
    if one.ast.value == other.ast.value:
        return True
    return z3.BoolRef(z3.Z3_mk_eq(one.ctx.ref(), one.ast, other.ast), one.ctx)


def choose(condition: Term, then: Term, otherwise: Term) -> Term:
    """Return `then` where the condition holds. Both are of the same sort."""
    if not is_symbolic(condition):
        return then if condition else otherwise
    if then is otherwise or identity(then) == identity(otherwise):
        return then
    if isinstance(then, bool):
        return any_of(condition, otherwise) if then else all_of(negated(condition), otherwise)
    if isinstance(otherwise, bool):
        return implies(condition, then) if otherwise else all_of(condition, then)
    then, otherwise = as_z3(then), as_z3(otherwise)
    made = z3.Z3_mk_ite(condition.ctx.ref(), condition.ast, then.ast, otherwise.ast)
    return (z3.BoolRef if isinstance(then, z3.BoolRef) else z3.ArithRef)(made, condition.ctx)


def combined(operation: Callable[[Any, Any], Any], one: Term, other: Term) -> Term:
    """Apply one of Python's operators to two numbers."""
    if is_symbolic(one) or is_symbolic(other):
        return operation(as_z3(one), as_z3(other))
    return operation(one, other)


def total(terms: Iterable[Term]) -> Term:
    return sum(term for term in terms if is_symbolic(term) or term)
