"""Make small policies, whose tools have so few arguments and results that all can be tried.

Where the prover gets no types, it allows for more values than can be tried. The tools then also get
and give missing fields, nulls, lists and fractions.
"""

import json
import random
from dataclasses import replace
from itertools import product
from typing import Any, Literal

from turnstate.checking.tools import KnownTool, Tools

Policy = dict[str, Any]
IDS, AMOUNTS, VALUES = ["a", "b"], [1, 2], [0, 1]

_OF_LOOK = [
    {"key": "args.id"},
    {"key": "args.id", "when": "result.ok"},
    {"key": "args.id", "when": "result.v == 1 || args.id == 'a'"},
    {"key": "result.id"},
    {"key": "item", "each": "[args.id, 'b']", "value": "result"},
]
_OF_PAY = [
    {"value": "args.n"},
    {"value": "result.v"},
    {"value": "args.n", "when": "result.ok"},
    {"value": "2 / (args.n - 1)"},
    {"value": "args.id in paid ? min(paid[args.id] + args.n, 3) : args.n"},
]
_TOTALS = ["min(total + args.n, 4)", "min(total + result.v, 2)", "args.n", "(total + 1) % 3"]
_OF_ARGUMENTS = ["args.n < 2", "args.id == 'a'", "args.n * 3 / 2 == 1", "args.id in ['b']"]
_WITH_A_CALL = {
    "seen": ["args.id in seen", "seen[args.id].ok", "seen[args.id].v < args.n"],
    "paid": ["args.id in paid", "paid[args.id] == 1", "paid[args.id] + args.n <= 2"],
    "total": ["total + args.n <= 2", "total + args.n <= 3"],
    "last": ["last == args.id"],
    "per": ["states.p[args.id] == 's1'", "states.p[args.id] != 's0'"],
    "given": ["args.id == given.user"],
}
_WITHOUT_A_CALL = {
    "seen": [
        "size(seen) < 2",
        "seen.all(k, seen[k].ok)",
        "seen.exists(k, k == 'b')",
        "'a' in seen",
        "seen['a'].ok",
        "seen.all(k, seen[k].v <= '1')",
    ],
    "paid": [
        "size(paid) < 2",
        "paid.all(k, paid[k] < 2)",
        "!('b' in paid)",
        "size(paid.filter(k, paid[k] == 1)) < 1",
        "sum(paid.map(k, paid[k])) <= 2",
        "paid['a'] <= 2",
        "paid['a'] <= '2'",
    ],
    "total": ["total <= 2", "total <= 3", "total != 1"],
    "last": ["has(facts.last)", "last != 'b'"],
    "plain": ["states.p == 's1'", "states.p != 's2'"],
    "per": ["states.p['a'] != 's2'"],
}
_WITHOUT_TYPES = {
    "": [
        "[args.n] == [1]",
        "has(args.n)",
        "args.n != null",
        "size(args.ns) < 2",
        "args.n in args.ns",
        "args.ns == [1, 2]",
        "args.ns.all(x, x < 2)",
        "(args.ns + args.ns).exists(x, x == 2)",
        "args.ns[args.n - 1] == 2",
        "[args.n].exists(x, x == null)",
    ],
    "seen": ["seen[args.id].id == args.id", "seen[args.id].ok != true", "has(seen[args.id].v)"],
    "per": ["states.p[string(args.id)] == 's1'"],
}
Typed = Literal["all", "arguments", "nothing"]
"""What the prover is told the types of."""


def random_policy(chance: random.Random, typed: Typed) -> Policy:
    sources = {
        "seen": {"from": "look", **chance.choice(_OF_LOOK)},
        "paid": {"from": "pay", "key": "args.id", **chance.choice(_OF_PAY)},
        "total": {"from": "pay", "initial": "0", "value": chance.choice(_TOTALS)},
        "last": {"from": chance.choice(["look", ["look", "pay"]]), "value": "args.id"},
    }
    machine = chance.choice(["", "", "plain", "per"])
    names = chance.sample(sorted(sources), chance.choice([0, 1] if machine else [1, 1, 2]))
    policy: Policy = {"name": "p", "facts": {name: sources[name] for name in names}}
    topics = [*names, machine, *(["given"] if chance.random() < 0.15 else [])]
    lasting = [x for topic in topics for x in _WITHOUT_A_CALL.get(topic, ())]
    atoms = [*_OF_ARGUMENTS[:2], chance.choice(_OF_ARGUMENTS), *lasting]
    atoms += [x for topic in topics for x in _WITH_A_CALL.get(topic, ())] * 2
    if typed != "all":
        atoms += chance.sample(_WITHOUT_TYPES[""], 3)
        atoms += [x for topic in filter(None, topics) for x in _WITHOUT_TYPES.get(topic, ())]
    policy |= (
        _machine(chance, machine, [x for x in lasting if "states" not in x]) if machine else {}
    )
    policy["let"] = {"some": _formula(chance, atoms)}
    rules = {f"r{x}": _rule(chance, [*atoms, "some"]) for x in range(chance.randint(1, 3))}
    if chance.random() < 0.15:
        rules["shown"] = {"about": "result", "tools": ["look"], "require": "result.ok"}
    # A promise that repeats a rule is often true, and then the proof has work to do.
    atoms += [rule["require"] for rule in rules.values() if "about" not in rule] * 3
    promises = [
        {"says": "at a call", "tools": ["pay"], "always": _formula(chance, [*atoms, "approved"])}
    ]
    if lasting:
        promises.append({"says": "always", "always": _formula(chance, lasting)})
    return policy | {"rules": rules, "promises": promises}


def changed(chance: random.Random, policy: Policy) -> Policy:
    """Return the policy as it might have been before an edit."""
    rules = dict(policy["rules"])
    name = chance.choice([name for name in rules if name != "shown"])
    rules[name] = _rule(chance, [*_OF_ARGUMENTS, *[rules[name]["require"]] * 6])
    return policy | {"rules": rules, "promises": []}


def with_ids(policy: Policy, ids: list[Any]) -> Policy:
    """Return the policy for tools with those ids, which may be numbers."""
    text = json.dumps(policy)
    for usual, own in zip(IDS, ids, strict=True):
        text = text.replace(repr(usual), repr(own))
    given = {"given": {"user": ids if ids == IDS else "integer"}} if "given" in text else {}
    return dict(json.loads(text)) | given


def _formula(chance: random.Random, atoms: list[str]) -> str:
    one, other, third = (f"({chance.choice(atoms)})" for _ in range(3))
    forms = [one, one, f"!{one}", f"{one} || {other}", f"!{one} || {other}", f"{one} && {other}"]
    return chance.choice([*forms, f"{one} ? {other} : !{third}"])


def _rule(chance: random.Random, atoms: list[str]) -> dict[str, Any]:
    require = _formula(chance, atoms)
    is_for_both = "args.n" not in require and "some" not in require and chance.random() < 0.2
    rule = {"tools": ["pay", "look"] if is_for_both else ["pay"], "require": require}
    return rule | chance.choice([{}, {}, {}, {"else": "approval"}])


def _machine(chance: random.Random, kind: str, atoms: list[str]) -> Policy:
    first, second = (chance.choice(["look", "pay"]) for _ in range(2))
    guards = [{}, {}, {"conditions": "result.ok"}, {"when": "result.v == 1"}]
    guards += ({"when": atom} for atom in atoms[:1])
    rows = [
        {"source": "s0", "trigger": first, "dest": "s1", **chance.choice(guards)},
        {"source": "s1", "trigger": second, "dest": "s2", **chance.choice(guards)},
    ]
    if chance.random() < 0.3:
        rows.append({"source": "s2", "trigger": "look", "dest": "s0"})
    states = {}
    for name in ("s0", "s1", "s2"):
        tools = {row["trigger"] for row in rows if row["source"] == name}
        tools |= {tool for tool in ("look", "pay") if chance.random() < 0.3}
        states[name] = {"tools": sorted(tools), "accepting": name == "s2" or chance.random() < 0.2}
    lasts = chance.choice(["task", "conversation"])
    machine = {"initial": "s0", "lasts": lasts, "states": states, "transitions": rows}
    return machine | ({"per": "id"} if kind == "per" else {})


def tools_for(text: str, ids: list[Any], typed: Typed) -> Tools:
    """Return the two tools, with only those fields that the policy mentions.

    Their schemas' `examples` are all that brute force tries.
    """
    fields: dict[str, Any] = {"ok": [False, True], "v": VALUES, "id": ids}
    used = {x: y for x, y in fields.items() if f"result.{x}" in text or f"].{x}" in text}
    lists = {"ns": [[], [2], [1, 2]]} if "args.ns" in text else {}
    look, pay, result = map(schema_of, [{"id": ids}, {"id": ids, "n": AMOUNTS} | lists, used])
    if typed != "all":
        result = _with_odd_ones(result)
    if typed == "nothing":
        look, pay = _with_odd_ones(look), _with_odd_ones(pay)
        pay["examples"].append(pay["examples"][0] | {"n": 1.5})
    tools = KnownTool(("look",), False, look, result), KnownTool(("pay",), True, pay, result)
    return {tool.name: tool for tool in tools}


def as_told(tools: Tools, typed: Typed) -> Tools:
    """Return the tools as the prover gets them."""
    if typed == "all":
        return tools
    return {
        name: replace(x, arguments=x.arguments if typed == "arguments" else None, result=None)
        for name, x in tools.items()
    }


def _with_odd_ones(schema: dict[str, Any]) -> dict[str, Any]:
    usual = schema["examples"][-1]
    lacking = [{x: y for x, y in usual.items() if x != name} for name in usual]
    with_null = [usual | {name: None} for name in usual]
    return schema | {"examples": [*schema["examples"], *lacking, *with_null]}


def schema_of(choices: dict[str, Any]) -> dict[str, Any]:
    def one(values: list[Any]) -> dict[str, Any]:
        if type(values[0]) is int:
            return {"type": "integer", "minimum": values[0], "maximum": values[-1]}
        if type(values[0]) is list:
            return {"type": "array", "items": {"type": "integer"}}
        return {"enum": values}

    return {
        "properties": {name: one(values) for name, values in choices.items()},
        "required": [*choices],
        "additionalProperties": False,
        "examples": [dict(zip(choices, x, strict=True)) for x in product(*choices.values())],
    }
