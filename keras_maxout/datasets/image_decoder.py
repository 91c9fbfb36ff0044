"""Detecting image files and decoding them as displayed, through Pillow."""

import functools
import importlib.util
import mimetypes
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    from PIL import Image, TiffImagePlugin

# Pillow recognizes these formats, which contain no image or which it does not decode.
_NON_IMAGE_FORMATS = ("BUFR", "GRIB", "HDF5", "MPEG")
# Pillow decodes an EPS file by executing it in Ghostscript.
_UNSAFE_FORMATS = ("EPS",)
# In these formats, additional frames are previews, depth maps or layers.
_SINGLE_IMAGE_FORMATS = ("MPO", "PSD")
_LOSSY_FORMATS = ("AVIF", "JPEG", "MPO", "WEBP")
# Lossy compression makes the channels of a gray pixel differ by up to this amount.
_MAX_LOSSY_CHANNEL_DIFFERENCE = 4
_TIFF_BITS_PER_SAMPLE_TAG = 258
_TIFF_PHOTOMETRIC_TAG = 262
_TIFF_SAMPLE_FORMAT_TAG = 339
# A value of the photometric tag, and a value of the sample format tag.
_TIFF_WHITE_IS_ZERO = 0
_TIFF_UNSIGNED_INTEGER = 1


def is_image_file(path: Path) -> bool:
    """Returns whether a file has the suffix or the content of an image."""
    if path.suffix.lower() in _get_image_suffixes():
        return True
    if not _has_pillow():
        return False
    from PIL import Image

    try:
        with Image.open(path, formats=_get_supported_formats()):
            return True
    except Image.DecompressionBombError:
        return True
    # On a file of another type, each decoder raises different exception types.
    except Exception:
        return False


def decode_image(path: Path) -> np.ndarray:
    """Returns pixels from 0 to 255, of shape `(height, width, 1 or 3)`.

    Raises:
        ValueError: The file is corrupt, or has several frames, transparent pixels or
            an undefined pixel range.
    """
    from PIL import Image

    try:
        with Image.open(path, formats=_get_supported_formats()) as image:
            return _convert_to_pixels(image)
    # Each decoder raises different exception types.
    except Exception as error:
        raise ValueError(f"Cannot read {path} as an image: {error}") from error


def _has_pillow() -> bool:
    return importlib.util.find_spec("PIL") is not None


@functools.cache
def _get_supported_formats() -> list[str]:
    from PIL import Image

    Image.init()
    excluded_formats = (*_NON_IMAGE_FORMATS, *_UNSAFE_FORMATS)
    return [
        format_name for format_name in Image.ID if format_name not in excluded_formats
    ]


@functools.cache
def _get_image_suffixes() -> set[str]:
    """Returns the suffixes of all known image formats.

    Formats that Pillow cannot decode, such as HEIC, are included so that such a file
    raises an error instead of being skipped.
    """
    suffixes = {
        suffix
        for media_type_by_suffix in mimetypes.MimeTypes().types_map
        for suffix, media_type in media_type_by_suffix.items()
        if media_type.startswith("image/")
    }
    if _has_pillow():
        from PIL import Image

        for suffix, format_name in Image.registered_extensions().items():
            if format_name not in (*_NON_IMAGE_FORMATS, "PDF"):
                suffixes.add(suffix)
    return suffixes


def _convert_to_pixels(image: Image.Image) -> np.ndarray:
    from PIL import ImageOps

    is_multi_frame = getattr(image, "is_animated", False)
    if is_multi_frame and image.format not in _SINGLE_IMAGE_FORMATS:
        raise ValueError("it has several frames. Save each as a separate file.")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        return _scale_pixels_to_8_bits(image)[..., None]
    if image.mode == "L" and not image.has_transparency_data:
        return np.asarray(image)[..., None]
    rgba_pixels = np.asarray(image.convert("RGBA"))
    _reject_transparent_pixels(rgba_pixels[..., 3] < 255)
    tolerance = _MAX_LOSSY_CHANNEL_DIFFERENCE if image.format in _LOSSY_FORMATS else 0
    green_channel = rgba_pixels[..., 1:2]
    channel_differences = np.abs(rgba_pixels[..., :3] - green_channel.astype("int16"))
    if channel_differences.max() <= tolerance:
        return green_channel
    return rgba_pixels[..., :3]


def _scale_pixels_to_8_bits(image: Image.Image) -> np.ndarray:
    """Returns the pixels of a grayscale image of over 8 bits, scaled to [0, 255]."""
    bit_depth = 16
    is_inverted = False
    if image.format == "TIFF":
        tiff_tags = cast("TiffImagePlugin.TiffImageFile", image).tag_v2
        bit_depth = tiff_tags[_TIFF_BITS_PER_SAMPLE_TAG][0]
        is_inverted = tiff_tags.get(_TIFF_PHOTOMETRIC_TAG) == _TIFF_WHITE_IS_ZERO
        sample_format = tiff_tags.get(
            _TIFF_SAMPLE_FORMAT_TAG, (_TIFF_UNSIGNED_INTEGER,)
        )[0]
        has_known_range = sample_format == _TIFF_UNSIGNED_INTEGER and bit_depth <= 16
    else:
        has_known_range = image.format in ("JPEG2000", "PNG", "PPM")
    if image.mode == "F" or not has_known_range:
        raise ValueError(
            f"its pixels, of mode {image.mode}, have no defined value range. Save it "
            "with 8 or 16 unsigned bits, or pass the values in an .npz file."
        )
    pixels = np.asarray(image)
    if "transparency" in image.info:
        _reject_transparent_pixels(pixels == image.info["transparency"])
    max_value = 2**bit_depth - 1
    if is_inverted:
        pixels = max_value - pixels
    return pixels / (max_value / 255)


def _reject_transparent_pixels(is_transparent: np.ndarray) -> None:
    if is_transparent.any():
        raise ValueError("it has transparent pixels. Add an opaque background.")
