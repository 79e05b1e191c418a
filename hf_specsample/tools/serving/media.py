"""A request's images, sounds and videos. They are fetched here, so that transformers never opens a client's URL."""

import base64
import contextlib
import http.client
import io
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .errors import ApiError

_MOST_BYTES = 32 << 20  # of a download
_PATIENCE = 20  # seconds, for the same
_MOST_PARTS = 128  # in a request
_MOST_PIXELS = 256_000_000  # the same
_LOW_DETAIL = (512, 512)
_LONGEST_SOUND = 2 * 3600  # seconds
_BLOCK = 1 << 16  # frames
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# With no handler for file: or ftp:, a redirection cannot lead there either.
_HANDLERS = ("Proxy", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError", "Unknown")


def content_of(url: str, param: str, *, allows_urls: bool) -> bytes:
    if url.startswith("data:"):
        kind, _, text = url.partition(",")
        with contextlib.suppress(ValueError):
            if kind.endswith(";base64"):
                return base64.b64decode(text)
        raise ApiError(param, "a data: URL must hold base64")
    if not url.startswith(("http://", "https://")):
        raise ApiError(param, "a request cannot name a file; send a data: URL")
    if not allows_urls:
        raise ApiError(param, "this server fetches no URL without --allow-urls; send a data: URL")
    try:
        return _fetched(url)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ApiError(param, f"it could not be fetched: {error}") from None


class Media(contextlib.ExitStack):
    """Those of one request. They have one limit together, as a few bytes may unpack to a large image."""

    _room = 1.0  # the share of the limit that is left

    def image(self, content: bytes, param: str, *, is_small: bool) -> Any:
        try:
            image: Any = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
            self._take(image.width * image.height / _MOST_PIXELS, param)
            image = ImageOps.exif_transpose(image).convert("RGB")
        except Image.DecompressionBombError:
            raise ApiError(param, "the image has too many pixels") from None
        except (OSError, ValueError, SyntaxError):
            raise ApiError(param, f"it cannot be read as one of {', '.join(_IMAGE_FORMATS)}") from None
        if is_small:
            image.thumbnail(_LOW_DETAIL)
        return image

    def sound(self, content: bytes, param: str, rate: int) -> np.ndarray:
        sound = sound_in(content, param, rate)
        self._take(len(sound) / rate / _LONGEST_SOUND, param)
        return sound

    def video(self, content: bytes, param: str) -> str:
        """The path of a copy that lasts as long as this context, as transformers decodes a video only from a file."""
        if content[4:8] != b"ftyp" and not content.startswith(b"\x1a\x45\xdf\xa3"):  # a playlist may name other files
            raise ApiError(param, "it is neither MP4 nor WebM")
        self._take(0, param)
        path = Path(self.enter_context(tempfile.TemporaryDirectory())) / "video"
        path.write_bytes(content)
        return str(path)

    def _take(self, share: float, param: str) -> None:
        self._room -= max(share, 1 / _MOST_PARTS)
        if self._room < 0:
            limits = f"{_MOST_PARTS} images, sounds and videos, {_MOST_PIXELS:,} pixels or {_LONGEST_SOUND:,} seconds"
            raise ApiError(param, f"a request may have {limits} in all")


def sound_in(content: bytes, param: str, rate: int) -> np.ndarray:
    """In mono, with `rate` samples a second."""
    try:
        import soundfile
        import soxr
    except ImportError:
        raise ApiError(param, "the server needs the `audio` extra for sound: pip install soundfile soxr") from None
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.frames > _LONGEST_SOUND * file.samplerate:
                raise ApiError(param, f"the sound is longer than {_LONGEST_SOUND:,} seconds")
            stream = soxr.ResampleStream(file.samplerate, rate, 1)
            blocks = file.blocks(_BLOCK, dtype="float32", always_2d=True)  # each [frames, channels]
            parts = [stream.resample_chunk(block.mean(1)) for block in blocks]
    except soundfile.LibsndfileError:
        raise ApiError(param, "it cannot be read as WAV, FLAC, MP3, Ogg or AIFF") from None
    sound = np.concatenate([*parts, stream.resample_chunk(np.zeros(0, np.float32), last=True)])
    if not len(sound) or not np.isfinite(sound).all():
        raise ApiError(param, "it has no samples, or some that are not numbers")
    return sound


def _fetched(url: str) -> bytes:
    opener = urllib.request.OpenerDirector()
    for name in _HANDLERS:
        opener.add_handler(getattr(urllib.request, f"{name}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    content, deadline = bytearray(), time.monotonic() + _PATIENCE
    with opener.open(url, timeout=_PATIENCE) as response:
        while chunk := response.read1(1 << 16):
            content += chunk
            if len(content) > _MOST_BYTES or time.monotonic() > deadline:
                raise ValueError(f"it takes more than {_MOST_BYTES:,} bytes or {_PATIENCE} seconds")
    return bytes(content)
