"""What expressions mean. Numbers are exact, whatever the application's decimal context."""

import decimal
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from tests.support.orders import DONE, fates
from turnstate import tool
from turnstate.machine.spec import Formula, Place
from turnstate.task.cel.evaluation import Frame, run
from turnstate.task.cel.expression import Expression
from turnstate.task.cel.values import Failed, read
from turnstate.testing import call

ORDER = {"price": 100, "fee": 0.7, "tax": 0.1, "code": "AB-12", "tags": ["x", "y"], "note": None}


def value_of(text, **variables):
    variables = {"order": ORDER} | variables
    program = Expression(Formula(text, Place("rules.yaml", 1))).program
    return run(program, Frame(lambda name: read(variables[name]), lambda _, work: work()))


@pytest.mark.parametrize(
    "text",
    [
        "0.1 + 0.2 == 0.3 && !(order.fee + order.tax < 0.8)",
        "order.price - 94.8 == 5.2 && order.price * 1.1 == 110 && order.price == 100.0",
        "7 / 2 == 3 && -7 / 2 == -3 && 7 / 2.0 == 3.5 && 1.0 / 3 * 3 == 1 && -7 % 3 == -1",
        "round(2.5) == 3 && round(-2.5) == -3 && round(1.005, 2) == 1.01 && round(2.4) == 2",
        "9007199254740993 + 1 == 9007199254740994 && 1e2 == 100 && 0x10 == 16 && 3u == 3",
        "sum([1, 0.5, order.fee]) == 2.2 && sum([]) == 0 && 1 in [1.0] && int(-1.9) == -1",
        "double('19.99') == 19.99 && int('12') == 12 && string(0.50) == '0.5'",
        "order.code.substring(3) == '12' && order.code.substring(5) == ''",
        "order.code.substring(0, 5) == 'AB-12' && 'añb'.substring(1, 2) == 'ñ'",
        "order.code.split('-') == ['AB', '12'] && order.tags.join('+') == 'x+y'",
        "order.code.indexOf('-') == 2 && 'aXa'.lastIndexOf('a') == 2 && 'ab'.charAt(1) == 'b'",
        "'ÄB'.lowerAscii() == 'Äb' && ' a '.trim() == 'a' && 'aa'.replace('a', 'b', 1) == 'ba'",
        "'%s owes %.2f'.format(['Ann', 1.005]) == 'Ann owes 1.01'",
        r"order.code.matches('^[A-Z]+-\\d+$') && !'12\n'.matches('^12$') && !'٣'.matches(r'\d')",
        r"""'\x41\u00e9\n' == "Aé\n" && r'\n'.size() == 2 && b'a' == bytes('a')""",
        "has(order.price) && !has(order.cost) && order.note == null && 'fee' in order",
        "order.tags.all(x, x < 'z') && order.tags.exists_one(x, x == 'y') && size(order) == 6",
        "[1, 2, 3].filter(x, x > 1).map(x, x * 2) == [4, 6] && [1, 2].map(x, x > 1, -x) == [-2]",
        "{'a': 1}.a == 1 && {1: 'a'}[1] == 'a' && [[1]] == [[1.0]] && true != dyn(1)",
        "(order.cost > 1 || true) && !(order.cost > 1 && false) && (true ? true : order.cost)",
        "[0, 1].exists(x, 1 / x == 1) && ![0, 1].all(x, 1 / x == 2)",
        "timestamp('2027-01-01T01:00:00+01:00') == timestamp('2027-01-01T00:00:00Z')",
        "timestamp('2027-01-02T00:00:00Z') - duration('1h30m') < timestamp('2027-01-01T23:00:00Z')",
        "timestamp('2027-01-01T03:00:00Z').getFullYear('America/New_York') == 2026",
        "timestamp('2027-01-03T00:00:00Z').getDayOfWeek() == 0 && duration('90m').getHours() == 1",
        "min(1, 0.5) == 0.5 && max([1, order.fee]) == 1 && abs(-0.1) == 0.1 && !(1 in [true])",
        r"!'é'.matches('[[:alpha:]]') && !'é'.matches(r'[^\W_]') && 'é'.matches(r'^\p{L}$')",
        r"'é'.matches(r'[\W]') && 'é'.matches('[[:^alpha:]]') && 'a1'.matches(r'^[a\d]{2}$')",
        "'/a/{id}'.matches('^/a/{id}$') && !'zzz'.matches('^(abc){e}$') && 'aa'.matches('(?U)a+')",
        "'a{,2}'.matches('^a{,2}$') && string(1e-40).endsWith('01')",
        "1 + 2 * 3 == 7 && 8 - 2 - 1 == 5 && --1 == 1 // A comment.",
    ],
)
def test_it_holds(text):
    with decimal.localcontext(prec=2, traps=[decimal.Inexact, decimal.FloatOperation]):
        assert value_of(text) is True


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("order.cost > 1", "cost"),
        ("order.price / 0 > 1", "zero"),
        ("order.fee / 0.0 > 1", "zero"),
        ("order.code > 1", "does not take"),
        ("order.tags[2] == 'z'", "no element 2"),
        ("order.tags[-1] == 'y'", "no element -1"),
        ("order.code.substring(6) == ''", "no place 6"),
        ("double(order.code) > 1", "AB-12"),
        ("order.tags.all(x, x.cost)", "cost"),
        ("min(order.tags) > 1", "at least one number"),
        ("double('1e999999999') > order.fee", "too large"),
    ],
)
def test_it_fails(text, cause):
    with pytest.raises(Failed, match=cause):
        value_of(text)


def test_money_adds_up_as_fractions_do():
    chance = random.Random(0)
    for _ in range(300):
        cents = [chance.randrange(-(10**9), 10**9) for _ in range(3)]
        a, b, c = (x / 100 if x % 100 else x // 100 for x in cents)
        expected = Fraction(cents[0] + cents[1], 100) * Fraction(cents[2], 100)
        assert value_of("(a + b) * c", a=a, b=b, c=c) == expected


@pytest.mark.parametrize(
    ("amount", "fate"), [("0.3", "succeeded"), ("0.30000000000000000001", "forbidden")]
)
async def test_a_rule_sees_every_digit_of_a_decimal(chat, task_file, amount, fate):
    def pay(amount: Decimal): ...

    chat.play([call(pay, amount=amount), DONE])
    task = task_file("rules: {most: {tools: [pay], require: args.amount <= 0.1 + 0.2}}")
    with decimal.localcontext(prec=2):
        assert fates(await chat.agent(tools=[pay], task=task).run("Go.")) == [fate]


async def test_a_key_does_not_depend_on_the_decimal_context(chat):
    @tool(once="amount")
    def pay(amount: Decimal): ...

    chat.play([call(pay, amount=x) for x in ("100.01", "100.02", "100.010")] + [DONE])
    with decimal.localcontext(prec=2):
        outcome = await chat.agent(tools=[pay]).run("Go.")
    assert fates(outcome) == ["succeeded", "succeeded", "repeated"]


@pytest.mark.parametrize(
    ("text", "many", "cause"),
    [
        ("many.all(x, x.matches('^(a|aa)+$'))", ["a" * 60 + "!"] * 500, "too hard"),
        ("many.all(x, x in many)", [x / 2 + 0.25 for x in range(5000)], "loop steps"),
    ],
)
def test_the_cost_of_a_whole_expression_is_limited(text, many, cause):
    with pytest.raises(Failed, match=cause):
        value_of(text, many=many)


@pytest.mark.parametrize("amount", ["1e-1000", "1e-120000000"])
async def test_a_number_that_is_too_long_stops_only_its_call(chat, task_file, amount):
    def pay(amounts: list[Decimal]): ...

    task = task_file(
        "facts: {paid: {from: pay, each: args.amounts, key: string(item)}}\n"
        "rules: {most: {tools: [pay], require: sum(args.amounts) <= 100}}"
    )
    chat.play([call(pay, amounts=[amount]), DONE])
    assert fates(await chat.agent(tools=[pay], task=task).run("Go.")) == ["forbidden"]
