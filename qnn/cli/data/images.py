"""Image files as one array of pixels, decoded a few at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from qnn.cli.data.options import DataOptions
from qnn.dtypes import UINT8, Array, DType
from qnn.errors import InputError
from qnn.ir import Value

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@attrs.frozen
class Images:
    """Looks like a stored array of uint8 in NHWC order."""

    paths: Sequence[Path]
    shape: tuple[int, ...]
    resize: str | int
    dtype: DType = UINT8

    def __str__(self) -> str:
        more = len(self.paths) - 1
        return f"{self.paths[0]} and {more} more" if more else str(self.paths[0])

    def chunks(self, entries: int | None) -> Iterator[Array]:
        step = entries or len(self.paths)
        for start in range(0, len(self.paths), step):
            yield np.stack([self._pixels(path) for path in self.paths[start : start + step]])

    def _pixels(self, path: Path) -> Array:
        height, width, channels = self.shape[1:]
        image = _decode(path, _MODES[channels])
        if self.resize == "stretch":
            box = None
        else:
            zoom = max(width / image.width, height / image.height)
            if isinstance(self.resize, int):
                zoom = max(zoom, self.resize / min(image.size))
            left, top = (image.width - width / zoom) / 2, (image.height - height / zoom) / 2
            left, top = max(left, 0), max(top, 0)
            box = (left, top, image.width - left, image.height - top)
        resized = image.resize((width, height), Image.Resampling.BILINEAR, box)
        return np.asarray(resized).reshape(height, width, channels)


def channels_first(value: Value, options: DataOptions) -> bool:
    """Whether the input is laid out as NCHW."""
    if options.layout is not None or value.rank < 3:
        return options.layout == "nchw"
    return value.shape[-1] not in _MODES and value.shape[-3] in _MODES and value.rank == 4


def open_images(paths: Sequence[Path], value: Value, options: DataOptions) -> Images:
    """Images in the size and with the channels that the input `value` takes."""
    if value.rank not in (3, 4):
        raise InputError(f"{paths[0]} is an image, but input {value} is not shaped like one")
    if channels_first(value, options):
        channels, height, width = value.shape[-3:]
    elif value.rank == 3 and value.shape[-1] not in _MODES:
        height, width, channels = (*value.shape[1:], 1)
    else:
        height, width, channels = value.shape[-3:]
    if not isinstance(channels, int):
        channels = 3
    if channels not in _MODES:
        raise InputError(f"input {value} has {channels} channels; an image gives 1, 3 or 4")
    if options.size is not None:
        height, width = options.size
    elif not (isinstance(height, int) and isinstance(width, int)):
        width, height = _decode(paths[0], "L").size
    return Images(paths, (len(paths), height, width, channels), options.resize)


def _decode(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            if file.format == "TIFF" and getattr(file, "is_animated", False):
                raise ValueError("it has several pages; save each as a file")
            if file.mode in ("I", "F"):
                raise ValueError("its pixels have no fixed range; save them as a .npy array")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey instead of scaling it.
                bits = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])[0]
                image = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(UINT8))
            if "transparency" in image.info:
                image = image.convert("RGBA")
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from None
