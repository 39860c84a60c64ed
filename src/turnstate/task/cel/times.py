"""Timestamps and durations in expressions. Both are exact to the microsecond."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from fractions import Fraction
from zoneinfo import ZoneInfo

from turnstate.task.cel.values import Failed, exact

_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_OFFSET = re.compile(r"([-+]?)(\d\d):(\d\d)")
_SPAN = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(h|ms|m|s|us|ns)")
_DURATION = re.compile(rf"[-+]?(0|(?:{_SPAN.pattern})+)")
_MICROSECONDS: dict[str, int | Fraction] = {"h": 3600 * 10**6, "m": 60 * 10**6, "s": 10**6}
_MICROSECONDS |= {"ms": 1000, "us": 1, "ns": Fraction(1, 1000)}
_MICROSECOND = timedelta(microseconds=1)

CALENDAR: dict[str, Callable[[datetime], int]] = {
    "getFullYear": lambda moment: moment.year,
    "getMonth": lambda moment: moment.month - 1,
    "getDate": lambda moment: moment.day,
    "getDayOfMonth": lambda moment: moment.day - 1,
    "getDayOfWeek": lambda moment: moment.isoweekday() % 7,
    "getDayOfYear": lambda moment: moment.timetuple().tm_yday - 1,
    "getHours": lambda moment: moment.hour,
    "getMinutes": lambda moment: moment.minute,
    "getSeconds": lambda moment: moment.second,
    "getMilliseconds": lambda moment: moment.microsecond // 1000,
}


def timestamp(text: str) -> datetime:
    if _DATE.fullmatch(written := text.strip().upper()):
        return date(written)
    if not _TIMESTAMP.fullmatch(written):
        raise Failed(f"{text[:100]!r} is no time with a zone")
    return datetime.fromisoformat(written).astimezone(UTC)


def date(moment: str | datetime, zone: str = "") -> datetime:
    """Return a day as its first moment in UTC. A text has the day that it names, in any zone."""
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment.strip())
    elif zone:
        moment = moment.astimezone(_zone(zone))
    return datetime(moment.year, moment.month, moment.day, tzinfo=UTC)


def duration(text: str) -> timedelta:
    if not _DURATION.fullmatch(text):
        raise Failed(f"{text[:100]!r} is no duration")
    spans = (exact(number) * _MICROSECONDS[unit] for number, unit in _SPAN.findall(text))
    length = timedelta(microseconds=int(sum(spans)))
    return -length if text.startswith("-") else length


def in_zone(part_of: Callable[[datetime], int]) -> Callable[..., int]:
    return lambda moment, zone=None: part_of(moment.astimezone(_zone(zone) if zone else UTC))


def _zone(name: str) -> tzinfo:
    if offset := _OFFSET.fullmatch(name):
        span = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
        return timezone(-span if offset[1] == "-" else span)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise Failed(f"{name[:100]!r} is no time zone") from None


def counting(unit: timedelta) -> Callable[[timedelta], int]:
    return lambda span: int(Fraction(span // _MICROSECOND, unit // _MICROSECOND))


def milliseconds(span: timedelta) -> int:
    count = abs(span).microseconds // 1000
    return count if span.days >= 0 else -count


def as_text(value: datetime | timedelta) -> str:
    if isinstance(value, datetime):
        seconds = value.replace(microsecond=0, tzinfo=None).isoformat()
        return f"{seconds}{_part_of_a_second(value.microsecond)}Z"
    sign, length = "-" if value.days < 0 else "", abs(value)
    return f"{sign}{length // timedelta(seconds=1)}{_part_of_a_second(length.microseconds)}s"


def _part_of_a_second(microseconds: int) -> str:
    return f".{microseconds:06}".removesuffix("000") if microseconds else ""
