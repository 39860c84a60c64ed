"""Images and PDFs, in prompts and in tools' results."""

import base64
import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from turnstate.errors import UsageError

TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
MAX_BYTES = 32 * 2**20
_HEAD_OF_AN_IMAGE = 2**19
_MARKS = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a PDF, for a prompt or a tool's result. `type` is its MIME type."""

    type: str
    base64: str = field(repr=False)
    name: str = ""

    def __post_init__(self) -> None:
        if self.type not in TYPES:
            raise UsageError(f"Models take {', '.join(TYPES)}; got {self.name or self.type!r}.")
        if not (isinstance(self.base64, str) and self.base64.isascii() and self.base64):
            raise UsageError("Media needs its content. Use Media.from_bytes or read_media.")
        if len(self.base64) > MAX_BYTES * 4 // 3 + 4:
            raise UsageError(f"An image or a PDF may hold {MAX_BYTES // 2**20} MiB at most.")

    @classmethod
    def from_bytes(cls, data: bytes, type: str, name: str = "") -> Self:
        """Make one from the content of a file."""
        return cls(type, base64.b64encode(data).decode(), name)

    @property
    def is_image(self) -> bool:
        return self.type.startswith("image/")

    @property
    def url(self) -> str:
        return f"data:{self.type};base64,{self.base64}"

    @property
    def filename(self) -> str:
        return self.name or "document.pdf"

    def __str__(self) -> str:
        """Return what stands for the media in text. Different content reads differently."""
        digest = hashlib.sha256(self.base64.encode()).hexdigest()[:12]
        return f"[{' '.join(filter(None, [self.type, self.name, digest]))}]"


Parts = Sequence[str | Media]


@dataclass(frozen=True)
class ImageLimit:
    base64_bytes: int | None = None
    pixels: int | None = None
    """Along either side."""

    def passed_by(self, data: str) -> str | None:
        """Describe the limit that an image in base64 is over, if any."""
        if self.base64_bytes and len(data) > self.base64_bytes:
            return f"{self.base64_bytes * 3 / 4 / 2**20:.3g} MiB"
        if self.pixels and _longest_side(data) > self.pixels:
            return f"{self.pixels:,} pixels on a side"
        return None


OPENAI_IMAGES = ImageLimit(base64_bytes=20 * 2**20 * 4 // 3)


def image_type(data: str) -> str | None:
    """Return the type that an image in base64 really has, if it is one that models take."""
    try:
        head = base64.b64decode(data[:16], validate=True)
    except ValueError:
        return None
    return next((type for mark, type in _MARKS.items() if re.match(mark, head, re.DOTALL)), None)


def _longest_side(data: str) -> int:
    import imagesize  # type: ignore[import-untyped]

    try:
        return int(max(imagesize.get(io.BytesIO(base64.b64decode(data[:_HEAD_OF_AN_IMAGE])))))
    except (ValueError, OSError):
        return 0  # The server will say what it makes of it.
