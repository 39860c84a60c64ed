"""Turn an expression's text into its tree."""

import re
from functools import cache
from typing import Any

import lark

from turnstate.task.cel.tree import AND, CHOICE, INDEX, OR, Node
from turnstate.task.cel.values import Failed, exact

DEEPEST = 100
MACROS = {"all": (1,), "exists": (1,), "exists_one": (1,), "filter": (1,), "map": (1, 2)}
"""How many expressions each takes after its variable."""

_WORDS = {
    "true": Node("constant", "boolean", value=True),
    "false": Node("constant", "boolean", value=False),
    "null": Node("constant", "null"),
}
_ESCAPE = re.compile(
    r"\\(?:([0-3][0-7]{2})|([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))", re.DOTALL
)
_ESCAPED = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))


def parse(text: str) -> Node:
    """Return an expression's tree. Raises `Failed` with the cause."""
    try:
        tree: Any = _parser().parse(text)
    except lark.UnexpectedCharacters as error:
        raise Failed(f"{error.char!r} is not expected here") from None
    except lark.UnexpectedToken as error:
        found = f"{error.token.value!r} is not expected here" if error.token else "it ends too soon"
        raise Failed(found) from None
    level = [tree]
    for _ in range(DEEPEST):
        level = [part for node in level for part in node.parts]
    if level:
        raise Failed(f"it is nested more than {DEEPEST} deep")
    assert isinstance(tree, Node)
    return tree


@cache
def _parser() -> lark.Lark:
    return lark.Lark.open(
        "grammar.lark", __file__, start="expression", parser="lalr", transformer=_Builder()
    )


@lark.v_args(inline=True)
class _Builder(lark.Transformer[lark.Token, Node]):
    """Each method builds the node for the grammar's rule of that name."""

    def choice(self, *parts: Node) -> Node:
        return Node("call", CHOICE, parts)

    def any_of(self, *parts: Node) -> Node:
        return Node("call", OR, parts)

    def all_of(self, *parts: Node) -> Node:
        return Node("call", AND, parts)

    def binary(self, left: Node, operator: lark.Tree[lark.Token], right: Node) -> Node:
        (sign,) = operator.children
        return Node("call", "@in" if sign == "in" else f"_{sign}_", (left, right))

    def unary(self, operator: lark.Tree[lark.Token], operand: Node) -> Node:
        (sign,) = operator.children
        if sign == "-" and operand.kind == "constant" and operand.name in ("integer", "number"):
            return Node("constant", operand.name, value=-operand.value)
        return Node("call", f"{sign}_", (operand,))

    def field(self, owner: Node, name: str) -> Node:
        return Node("field", name.strip("`"), (owner,))

    def index(self, owner: Node, key: Node) -> Node:
        return Node("call", INDEX, (owner, key))

    def method(self, receiver: Node, name: str, *arguments: Node) -> Node:
        if name not in MACROS:
            return Node("call", str(name), (receiver, *arguments))
        if len(arguments) - 1 not in MACROS[name] or arguments[0].kind != "name":
            raise Failed(f"{name} takes a name and an expression, as in {name}(x, x > 0)")
        return Node("loop", str(name), (receiver, *arguments[1:]), arguments[0].name)

    def function(self, name: str, *arguments: Node) -> Node:
        if name != "has":
            return Node("call", str(name), arguments)
        if len(arguments) != 1 or arguments[0].kind != "field":
            raise Failed("has takes a field, as in has(order.note)")
        return Node("has", arguments[0].name, arguments[0].parts)

    def name(self, name: str) -> Node:
        return _WORDS.get(name) or Node("name", str(name))

    def list(self, *parts: Node) -> Node:
        return Node("list", parts=parts)

    def map(self, *parts: Node) -> Node:
        return Node("map", parts=parts)

    def whole(self, text: str) -> Node:
        digits = text.lower().removesuffix("u")
        return Node("constant", "integer", value=int(digits, 16 if "x" in digits else 10))

    def fraction(self, text: str) -> Node:
        return Node("constant", "number", value=exact(str(text)))

    def text(self, token: str) -> Node:
        quoted = token.lstrip("bBrR")
        prefix = token[: -len(quoted)].lower()
        marks = 3 if quoted[:3] in ('"""', "'''") else 1
        body = quoted[marks:-marks]
        if "b" in prefix:
            body = body.encode().decode("latin-1")  # Each character now stands for one byte.
        try:
            body = body if "r" in prefix else _ESCAPE.sub(_unescaped, body)
            encoded = body.encode("latin-1" if "b" in prefix else "utf-8")
        except ValueError:
            raise Failed(f"{token} has an escape that stands for no character") from None
        if "b" in prefix:
            return Node("constant", "bytes", value=encoded)
        return Node("constant", "string", value=body)


def _unescaped(escape: re.Match[str]) -> str:
    octal, hexadecimal, letter = escape.groups()
    if letter is None:
        return chr(int(octal, 8) if octal else int(hexadecimal[1:], 16))
    if letter not in _ESCAPED:
        raise Failed(f"{escape[0]} is no escape. Double the backslash, or write r before the text")
    return _ESCAPED[letter]
