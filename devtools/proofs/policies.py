"""Make small policies, whose tools have so few arguments and results that all can be tried."""

import random
from typing import Any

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
        "has(seen.a)",
    ],
    "paid": [
        "size(paid) < 2",
        "paid.all(k, paid[k] < 2)",
        "!('b' in paid)",
        "size(paid.filter(k, paid[k] == 1)) < 1",
        "sum(paid.map(k, paid[k])) <= 2",
    ],
    "total": ["total <= 2", "total <= 3", "total != 1"],
    "last": ["has(facts.last)", "last != 'b'"],
    "plain": ["states.p == 's1'", "states.p != 's2'"],
}


def random_policy(chance: random.Random) -> Policy:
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


def tools_for(text: str) -> Tools:
    """Return the two tools, with only those fields in a result that the policy mentions."""
    fields = {"ok": [False, True], "v": VALUES, "id": IDS}
    used = {x: y for x, y in fields.items() if f"result.{x}" in text or f"].{x}" in text}
    return {
        "look": KnownTool(("look",), False, schema_of({"id": IDS}), schema_of(used)),
        "pay": KnownTool(("pay",), True, schema_of({"id": IDS, "n": AMOUNTS}), schema_of(used)),
    }


def schema_of(choices: dict[str, Any]) -> dict[str, Any]:
    def one(values: list[Any]) -> dict[str, Any]:
        if type(values[0]) is int:
            return {
                "type": "integer",
                "minimum": values[0],
                "maximum": values[-1],
                "examples": values,
            }
        return {"enum": values, "examples": values}

    properties = {name: one(values) for name, values in choices.items()}
    return {"properties": properties, "required": [*choices], "additionalProperties": False}
