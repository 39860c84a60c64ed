"""The prover's verdicts on seeded policies, and whether the comparison would notice a wrong one."""

import pytest

from devtools.proofs.comparison import compare
from turnstate.checking.proving import functions
from turnstate.checking.proving.induction import Induction

SEEDS = range(25)
FACT_KEEPS_A_NULL = 8001969, 8002161


@pytest.mark.parametrize("seed", [*SEEDS, *FACT_KEEPS_A_NULL])
def test_brute_force_agrees(seed):
    found = compare(seed)
    assert found.faults == [], found.text


def test_a_prover_that_believes_any_invariant_is_noticed(monkeypatch):
    monkeypatch.setattr(Induction, "rules_out_at_once", lambda *_: True)
    assert any(compare(seed).faults for seed in SEEDS)


def test_a_comparison_that_is_translated_wrongly_is_noticed(monkeypatch):
    monkeypatch.setitem(functions._ORDER, "_<=_", functions._ORDER["_<_"])
    assert any(compare(seed).faults for seed in range(100))
