"""Find amounts, links and whole values in what a person or a model has written."""

import re
from fractions import Fraction

from turnstate.task.cel.values import BuiltList, exact

_CODES = "USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|INR|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR"
_SIGN = rf"[$€£¥₹]|(?<![a-z])(?:{_CODES}|kr)(?![a-z])"
_WORD = r"(?:dollars?|euros?|pounds?|yen|francs?|rupees?|kroner|kronor|bucks|cents?)\b"
_GAP = r"[\s*_]{0,4}"
_NUMBER = r"(?:[0-9]{1,3}(?:[ '\xa0\u202f][0-9]{3})+(?![0-9])|[0-9]+)(?:[.,][0-9]+)*|\.[0-9]+"
_AMOUNT = re.compile(
    rf"(?P<before>(?:{_SIGN}){_GAP}[-+]?)?(?P<number>{_NUMBER})"
    rf"(?P<after>{_GAP}(?:{_WORD}|(?:{_SIGN})(?![0-9])))?",
    re.IGNORECASE,
)
# Chat programs make a link of a bare name too. Without a path, it could as well be a file's.
_BARE_HOST = (
    r"(?<![\w@./-])(?:[a-z0-9][a-z0-9-]{0,62}\.){1,127}"
    r"(?:[a-z]{2,63}(?=(?::[0-9]{1,5})?[/?#]\w)|(?:com|net|org|info|biz|io|xyz)(?![\w@-]|\.\w))"
)
_LINK = re.compile(
    r"""(?:\]\(|\]:|\b(?:href|src|srcset|action)\s{0,9}=)[\s<"']{0,9}(?P<target>[^\s<>"')]+)"""
    r"|(?P<address>(?:[a-z][a-z0-9+]{0,30}://|(?<![a-z0-9])(?:www\.|mailto:|//(?=[\w-]+\.\w)))"
    rf"""[^\s<>"'\]]+|{_BARE_HOST}(?:[:/?#][^\s<>"'\]]*)?)""",
    re.IGNORECASE,
)
_OPENS_A_VALUE = re.compile(r"""(?:^|\s|(?<![0-9])[,;])[(\[<"'“‘«`*$€£¥₹#]*\Z""")  # noqa: RUF001
_CLOSES_A_VALUE = re.compile(r"""[)\]>"'”’»`*.:!?%€]*(?:$|\s|[,;](?![0-9]))""")  # noqa: RUF001
_IN_THOUSANDS = re.compile(r"(?<![\w.-])[0-9]{1,3}(?:[ \xa0\u202f][0-9]{3})+(?![0-9])")
_LONGEST_OPENING = 8


def amounts(text: str) -> BuiltList:
    """Return each number that stands with a currency, without its sign. 50 cents are 0.5."""
    marked = (x for x in _AMOUNT.finditer(text) if x["before"] or x["after"])
    return BuiltList(
        _value_of(x["number"]) / (100 if "cent" in (x["after"] or "").lower() else 1)
        for x in marked
    )


def _value_of(written: str) -> Fraction:
    """Read 1,194.50 and 1.194,50 alike. Three digits after a lone mark are thousands."""
    *groups, last = re.split("[.,]", re.sub("[^0-9.,]", "", written))
    marks = {*written} & {".", ","}
    is_whole = len(last) == 3 and len(marks) == 1 and groups[0].strip("0")
    return exact("".join(groups) + ("" if is_whole or not groups else ".") + last)


def links(text: str) -> BuiltList:
    """Return the addresses in a text, and the targets of its Markdown and HTML links."""
    found = (x["target"] or x["address"].rstrip(".,;:!?)*_`") for x in _LINK.finditer(text))
    return BuiltList(dict.fromkeys(found))


def stands_whole(value: str, text: str) -> bool:
    """Return whether the value is in the text, and not as a part of a longer word or number."""
    # In a link's path, another case is another place.
    if "/" not in value:
        value, text = value.casefold(), text.casefold()
    value, text = (_IN_THOUSANDS.sub(lambda x: "_".join(x[0].split()), y) for y in (value, text))
    start = text.find(value) if value.strip() else -1
    while start >= 0:
        is_opened = _OPENS_A_VALUE.search(text, max(0, start - _LONGEST_OPENING), start)
        if is_opened and _CLOSES_A_VALUE.match(text, start + len(value)):
            return True
        start = text.find(value, start + 1)
    return False
