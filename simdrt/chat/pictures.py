"""Pictures in messages: from any dialect's part to bytes, and from those to what a person sees."""

import base64
import binascii
import contextlib
import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from simdrt.errors import SimdrtError

if TYPE_CHECKING:
    from PIL.Image import Image

PARTS = "image", "image_url", "input_image"
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"  # others of Pillow's run programs
MAX_PIXELS = 64 * 10**6  # phones take 50 million
MAX_BYTES = 64 * 2**20
MAX_PICTURES = 32  # in a chat
PLACE = re.compile("(\ufffc[0-9a-f]{64}\ufffc)")  # where one stands in a message's text
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Picture:
    """A file's bytes, or an image of Pillow's. It is decoded only if no model has it already."""

    def __init__(self, content: "bytes | Image") -> None:
        if not isinstance(content, bytes):
            content = _as_seen(content)
            data = f"{content.size}".encode() + content.tobytes()
        elif len(data := content) > MAX_BYTES:
            raise ValueError(f"a picture's file is over the limit of {MAX_BYTES // 2**20} MiB")
        self._content, self.digest = content, hashlib.sha256(data).hexdigest()

    @classmethod
    def of_part(cls, part: Mapping[str, Any]) -> Self:
        """No text is taken for a path, since requests and lines carry only content."""
        match part:
            case {"source": {"type": "base64", "data": str(text)}}:
                return cls(_from_base64(text))
            case {"source": {"url": given}} | {"image_url": {"url": given}} | {"image_url": given}:
                pass
            case _:
                given = next(filter(None, map(part.get, ["image", "url", "path"])), None)
        if isinstance(given, str) and (start := DATA_URL.match(given)):
            return cls(_from_base64(given[start.end() :]))
        if isinstance(given, os.PathLike):
            return cls.of_file(given)
        if isinstance(given, bytes | bytearray | memoryview):
            return cls(bytes(given))
        if hasattr(given, "getbands"):
            return cls(given)
        raise ValueError("send the picture itself, in base64: no address or path is opened")

    @classmethod
    def of_file(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).expanduser().open("rb") as file:
                return cls(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise SimdrtError(f"cannot read {os.fspath(path)}: {error.strerror}") from None

    @property
    def place(self) -> str:
        return f"\ufffc{self.digest}\ufffc"

    def decoded(self) -> "Image":
        """In RGB."""
        if not isinstance(self._content, bytes):
            return self._content
        pillow = _pillow()
        try:
            with warnings.catch_warnings(action="ignore"):
                opened = pillow.open(io.BytesIO(self._content), formats=FORMATS)
        except pillow.DecompressionBombError:
            raise _too_large() from None
        except (OSError, ValueError, SyntaxError):
            raise ValueError(f"a picture is damaged, or is none of {', '.join(FORMATS)}") from None
        return _as_seen(opened)

    def as_part(self) -> dict[str, Any]:
        if not isinstance(data := self._content, bytes):
            data.save(file := io.BytesIO(), "PNG")
            data = file.getvalue()
        url = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}


class Illustrated(str):
    """A message's text, with a `PLACE` for each of its pictures. No JSON can make one."""

    pictures: dict[str, Picture]  # by their places

    @classmethod
    def of(cls, parts: Iterable[str | Picture]) -> Self:
        """Texts that stand together are on lines of their own."""
        pieces, pictures, follows_text = [], {}, False
        for part in filter(None, parts):
            if isinstance(part, Picture):
                pictures[part.place] = part
            pieces.append("\n" * follows_text + part if isinstance(part, str) else part.place)
            follows_text = isinstance(part, str)
        (text := cls("".join(pieces))).pictures = pictures
        return text

    def as_parts(self) -> list[dict[str, Any]]:
        """In OpenAI's form."""
        return [
            self.pictures[each].as_part()
            if each in self.pictures
            else {"type": "text", "text": each}
            for each in filter(None, PLACE.split(self))
        ]


def with_paths(messages: Any) -> Any:
    """For a program's own messages, in which a picture's text may name a file."""

    def part_of(given: Any) -> Any:
        match given:
            case {"type": "image", "image": str(name)} | {"type": "image", "path": str(name)}:
                if not re.match(r"data:|\w\w+://", name):
                    return {"type": "image", "image": Path(name)}
        return given

    def message_of(given: Any) -> Any:
        has_parts = isinstance(given, Mapping) and isinstance(given.get("content"), list | tuple)
        return {**given, "content": [*map(part_of, given["content"])]} if has_parts else given

    return [*map(message_of, messages)] if isinstance(messages, list | tuple) else messages


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError):
        raise ValueError("a picture is not in base64") from None


def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise SimdrtError("pictures need Pillow: install simdrt's `pictures` extra") from None
    return Image


def _too_large() -> ValueError:
    return ValueError(f"a picture is over the limit of {MAX_PIXELS:,} pixels")


def _as_seen(image: "Image") -> "Image":
    """Upright, in sRGB, and on white where it is transparent."""
    from PIL import ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _in_bytes(ImageOps.exif_transpose(image))
            alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
            colours = _in_srgb(image)
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders has errors of its own
        raise ValueError("a picture is damaged, or cut short") from None
    if not (colours.width and colours.height):
        raise ValueError("a picture has no pixels")
    white = _pillow().new("RGB", colours.size, "white") if alpha else None
    return _pillow().composite(colours, white, alpha) if alpha else colours


def _in_bytes(image: "Image") -> "Image":
    """Pillow would clip deeper greys, and so leave nearly all of them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    import numpy as np

    levels = np.asarray(image)
    peak = next((top for top in (1, 255) if image.mode[:2] != "I;" and levels.max() <= top), 65535)
    return _pillow().fromarray(
        (levels.clip(0, peak) * np.float32(255 / peak) + 0.5).astype(np.uint8)
    )


def _in_srgb(image: "Image") -> "Image":
    from PIL import ImageCms

    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a bad one too
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                plain = image if image.mode in ("CMYK", "L") else image.convert("RGB")
                srgb = ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(plain, own, srgb, outputMode="RGB") or plain
    return image.convert("RGB")
