from fractions import Fraction

import pytest

from turnstate.machine.spec import Formula, Place
from turnstate.task.cel.evaluation import Frame, run
from turnstate.task.cel.expression import Expression
from turnstate.task.cel.prose import amounts, links, stands_whole
from turnstate.task.cel.values import Failed


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("I refunded $1,194.50, and then $5.", "1194.5 5"),
        ("1.194,50 € or EUR 12,5 or 1 000 kr", "1194.5 12.5 1000"),
        ("**$**597, -$20, $-3 and $.99", "597 20 3 0.99"),
        ("20 dollars and 50 cents, 7USD, £0.125", "20 0.5 7 0.125"),
        ("Flight 23 $100, on 2024-05-15 for 3 people in 5 centuries", "100"),
        ("$1,000,000 and $1,194", "1000000 1194"),
    ],
)
def test_amounts_are_the_numbers_with_a_currency(text, found):
    assert amounts(text) == list(map(Fraction, found.split()))


def test_links_are_all_that_a_page_could_follow_or_fetch():
    text = (
        "See https://a.test/x?y=1, (www.b.test) or ![i](//c.test/p.png) <img src='d.test'>\n"
        "[e]: <e.test> mailto:f@g.test. Not h.txt."
    )
    assert links(text) == [
        "https://a.test/x?y=1",
        "www.b.test",
        "//c.test/p.png",
        "d.test",
        "e.test",
        "mailto:f@g.test",
    ]


@pytest.mark.parametrize(
    ("value", "text", "is_whole"),
    [
        ("50", "Send $50.", True),
        ("50", "Send 150, 500, 50.25, 1,50 or -50", False),
        ("500", "Send 1,500", False),
        ("a@x.test", "To b@x.test,A@x.test", True),
        ("a@x.test", "To b.a@x.test or a@x.test.org", False),
        ("x.test/Ab", "Open x.test/ab", False),
        ("main street", 'It is "Main Street"!', True),
        ("", "Anything", False),
    ],
)
def test_a_value_stands_whole_or_not(value, text, is_whole):
    assert stands_whole(value, text) is is_whole


def value_of(text):
    return run(Expression(Formula(text, Place("f", 1))).program, Frame({}.get, lambda _, x: x()))


@pytest.mark.parametrize(
    "text",
    [
        "zip([1, 2], ['a', 'b']) == [[1, 'a'], [2, 'b']]",
        "range(3) == [0, 1, 2] && range(1, 3) == [1, 2] && range(-1) == []",
        "timestamp('2030-01-31') == timestamp('2030-01-31T00:00:00Z')",
        "date('2030-01-31T23:00:00-05:00') == date('2030-01-31')",
        "date(timestamp('2030-01-31T23:30:00Z'), 'Europe/Oslo') == date('2030-02-01')",
    ],
)
def test_functions_for_lists_and_dates(text):
    assert value_of(text) is True


@pytest.mark.parametrize("text", ["zip([1], [])", "range(99999999999)", "date('soon')"])
def test_they_fail_rather_than_guess(text):
    with pytest.raises(Failed):
        value_of(text)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        (
            "See evil.test/a?card=4111, then evil.test:81?x.",
            ["evil.test/a?card=4111", "evil.test:81?x"],
        ),
        ("Go to (4111.Evil.com) or evil.io?", ["4111.Evil.com", "evil.io"]),
        ("Write to ann@mail.example.com or ann.org@example.org.", []),
        ("Open main.py, e.g. and/or 1.5/2 of it. Is it in notes.txt? Ask.Company knows.", []),
        pytest.param("a." * 50_000, [], id="long"),
    ],
)
def test_a_bare_address_is_a_link(text, found):
    assert links(text) == found
