"""Overwrite the bytes of a SQLite file that hold no data.

`secure_delete` zeroes a row where it is. It misses the copy that SQLite leaves in the middle of a
page when it rearranges the page's rows. No statement reaches that but `VACUUM`, which keeps all
writers waiting while it copies the whole file. SQLite never reads these bytes, so they are zeroed
in place. The layout is that of https://sqlite.org/fileformat2.html, sections 1.3 to 1.6.
"""

import os
import sqlite3
import struct
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from turnstate.support.forks import PerProcess

_FILE_HEADER_SIZE = 100
_HEADER_SIZE_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
# An overflow page begins with the number of the next one. From this many on, the number's first
# byte can look like the type of a b-tree page.
_MOST_PAGES = 2**25
_LARGEST_PAGE = 65_536
_PAGES_IN_A_READ = 64

Span = tuple[int, int]


class _Descriptors:
    """Keeps each file open for as long as any connection may have it open too.

    To close any descriptor of a file drops all the locks that this process holds on it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, Path] = {}

    def of(self, path: Path, in_use: Collection[Path]) -> int:
        with self._lock:
            for descriptor, known in list(self._open.items()):
                status = os.fstat(descriptor)
                if os.path.samestat(status, path.stat()):
                    return descriptor
                # SQLite deletes the log when a file's last connection closes.
                is_idle = known not in in_use and not Path(f"{known}-wal").exists()
                if is_idle or not status.st_nlink:
                    del self._open[descriptor]
                    os.close(descriptor)
            self._open[descriptor := os.open(path, os.O_RDWR)] = path
            return descriptor


_descriptors = PerProcess(_Descriptors)


class Pages:
    """A file as it stands. Make one while nobody may write, and the file has all of its log."""

    def __init__(self, path: Path, in_use: Collection[Path]) -> None:
        """Read the file's header. `in_use` are the files that this process has a store for."""
        self._file = _descriptors.get().of(path, in_use)
        header = os.pread(self._file, _FILE_HEADER_SIZE, 0)
        (size,) = struct.unpack_from(">H", header, 16)
        self._size: int = _LARGEST_PAGE if size == 1 else size
        self._count, first_trunk, free_count = struct.unpack_from(">III", header, 28)
        has_reserved_bytes, has_pointer_maps = bool(header[20]), any(header[52:56])
        self.is_plain = not (has_reserved_bytes or has_pointer_maps or self._count >= _MOST_PAGES)
        """Whether this module knows the layout. An extension or `auto_vacuum` changes it."""
        self._free = self._free_list(first_trunk, free_count)

    def with_leftovers(self) -> list[int]:
        """Return the pages whose unused bytes are not all zero.

        Others may write meanwhile, so each is only a suspect, which `wipe` looks at again.
        """
        found, size = [], self._size
        for first in range(1, self._count + 1, _PAGES_IN_A_READ):
            data = self._read(first, _PAGES_IN_A_READ)
            for number, start in enumerate(range(0, len(data), size), first):
                try:
                    if self._leftovers(number, data[start : start + size]):
                        found.append(number)
                except sqlite3.DatabaseError:
                    found.append(number)  # It may have been read in the middle of a write.
        return found

    def wipe(self, numbers: Iterable[int]) -> None:
        """Zero the unused bytes of these pages. Nobody may have written since this was made."""
        for number in (number for number in numbers if number <= self._count):
            for start, end in self._leftovers(number, self._read(number)):
                os.pwrite(self._file, bytes(end - start), (number - 1) * self._size + start)

    def sync(self) -> None:
        os.fsync(self._file)

    def _read(self, first: int, count: int = 1) -> bytes:
        return os.pread(self._file, count * self._size, (first - 1) * self._size)

    def _leftovers(self, number: int, page: bytes) -> list[Span]:
        if number in self._free:
            unused = [(self._free[number], self._size)]
        else:
            unused = _unused_in_tree(number, page)
        return [(start, end) for start, end in unused if page[start:end] != bytes(end - start)]

    def _free_list(self, trunk: int, expected: int) -> dict[int, int]:
        """Return the free pages, each with how many of its first bytes hold the list itself."""
        free: dict[int, int] = {}
        while trunk:
            _require(trunk <= self._count and trunk not in free, trunk)
            page = self._read(trunk)
            following, count = struct.unpack_from(">II", page)
            _require(8 + 4 * count <= self._size, trunk)
            free |= dict.fromkeys(struct.unpack_from(f">{count}I", page, 8), 0)
            free[trunk], trunk = 8 + 4 * count, following
        _require(len(free) == expected, 1)
        return free


def _unused_in_tree(number: int, page: bytes) -> list[Span]:
    """Return the gap before a b-tree page's rows, and the free blocks among them."""
    header = _FILE_HEADER_SIZE if number == 1 else 0
    if (header_size := _HEADER_SIZE_BY_PAGE_TYPE.get(page[header])) is None:
        return []
    block, cells, content = struct.unpack_from(">HHH", page, header + 1)
    gap, end = header + header_size + 2 * cells, content or _LARGEST_PAGE
    _require(gap <= end <= len(page), number)
    unused = [(gap, end)]
    while block:
        _require(end <= block <= len(page) - 4, number)
        following, size = struct.unpack_from(">HH", page, block)
        end = block + size
        _require(size >= 4 and end <= len(page), number)
        unused.append((block + 4, end))
        block = following
    return unused


def _require(is_sound: bool, number: int) -> None:
    if not is_sound:
        raise sqlite3.DatabaseError(f"page {number} is damaged")
