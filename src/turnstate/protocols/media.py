"""Images and PDFs, in prompts and in tools' results."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from turnstate.errors import UsageError

TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
MAX_BYTES = 32 * 2**20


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
        """From the content of a file."""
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
        """What stands for it in text. Different content reads differently."""
        digest = hashlib.sha256(self.base64.encode()).hexdigest()[:12]
        return f"[{' '.join(filter(None, [self.type, self.name, digest]))}]"


Parts = Sequence[str | Media]
