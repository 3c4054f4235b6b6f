"""What ImageJ and OME add to a TIFF file: calibration, timing, channel names and display."""

import math
from typing import Any

import numpy as np

from pullback.align.images import Image

_MILLIMETRES = {"nm": 1e-6, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "\\u00b5m": 1e-3, "micron": 1e-3,
                "microns": 1e-3, "mm": 1.0, "cm": 10.0, "m": 1e3, "å": 1e-7}  # fmt: skip
_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "µs": 1e-6, "min": 60.0, "h": 3600.0,
            "hr": 3600.0}  # fmt: skip
_IMAGEJ_GRID = ("ImageJ", "images", "channels", "slices", "frames", "hyperstack", "unit", "xunit",
                "yunit", "zunit", "spacing", "xorigin", "yorigin", "zorigin", "ROI",
                "Overlays")  # fmt: skip
"""These are about the old pixels."""
_OME_IMAGE = ("Name", "Description", "AcquisitionDate")
_OME_CHANNEL = ("Name", "AcquisitionMode", "Color", "ContrastMethod", "EmissionWavelength",
                "ExcitationWavelength", "Fluor", "IlluminationType", "NDFilter",
                "PinholeSize")  # fmt: skip

Spacing = tuple[float, float, float] | None
"""Along x, y and z, in mm."""


def read(file: Any, page: Any, index: int) -> tuple[Spacing, dict[str, Any]]:
    """The calibration and keywords of `Image`. Dots per inch are only about printing."""
    spacing, facts = None, {"metadata": dict[str, Any]()}
    if file.is_ome:
        spacing, facts = _read_ome(file.ome_metadata, index)
    elif file.is_imagej:
        spacing, facts = _read_imagej(file.imagej_metadata, page)
    if page.colormap is not None:
        facts["metadata"]["colormap"] = page.colormap
    return spacing, facts


def _spacing(sizes: list[Any], units: list[Any]) -> Spacing:
    x, y, z = (
        float(size or 0) * _MILLIMETRES.get(str(unit).lower(), 0)
        for size, unit in zip(sizes, units, strict=True)
    )
    return (x, y, abs(z) or x) if x > 0 and y > 0 else None


def _read_imagej(stated: dict[str, Any], page: Any) -> tuple[Spacing, dict[str, Any]]:
    sizes = [*(1 / dots if dots else None for dots in page.resolution), stated.get("spacing", 1)]
    units = [stated.get(f"{axis}unit", stated.get("unit", "")) for axis in "xyz"]
    labels, channels = stated.get("Labels", []), stated.get("channels", 1)
    seconds = stated.get("finterval", 0) * _SECONDS.get(stated.get("tunit", "s"), 0)
    return _spacing(sizes, units), {
        "channel_names": tuple(labels[:channels]) if len(labels) >= channels > 1 else (),
        "interval": seconds or None,
        "metadata": {"imagej": {key: x for key, x in stated.items() if key not in _IMAGEJ_GRID}},
    }


def _read_ome(text: str, index: int) -> tuple[Spacing, dict[str, Any]]:
    from xml.etree import ElementTree

    images = ElementTree.fromstring(text).findall("{*}Image")
    if index >= len(images) or (pixels := images[index].find("{*}Pixels")) is None:
        return None, {"metadata": {}}
    channels = [channel.attrib for channel in pixels.findall("{*}Channel")]
    keys = [key + unit for key in _OME_CHANNEL for unit in ("", "Unit")]
    kept: dict[str, Any] = {
        key: value
        for key in _OME_IMAGE
        if (value := images[index].get(key) or images[index].findtext(f"{{*}}{key}"))
    }
    kept["Channel"] = [{key: x[key] for key in keys if key in x} for x in channels]
    sizes = [pixels.get(f"PhysicalSize{axis}") for axis in "XYZ"]
    units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XYZ"]
    unit = _SECONDS.get(pixels.get("TimeIncrementUnit", "s"), 0)
    names = tuple(channel.get("Name", "") for channel in channels)
    return _spacing(sizes, units), {
        "channel_names": names if any(names) else (),
        "interval": float(pixels.get("TimeIncrement", 0)) * unit or None,
        "metadata": {"ome": kept},
    }


def options(image: Image, axes: str, count: int, *, is_ome: bool) -> dict[str, Any]:
    """For tifffile's writer. What plain TIFF cannot say goes in ImageJ's form, or else in OME's."""
    microns = [] if image.affine is None else (image.grid().spacing[::-1] * 1e3).tolist()
    axes = "T" * (count > 1) + axes
    if not is_ome and not (microns or image.interval or "C" in axes or "imagej" in image.metadata):
        is_unnamed = image.metadata.get("is_unnamed")
        return {"metadata": {"axes": axes.replace("T", "Q") if is_unnamed else axes}}
    is_ordered = axes == "".join(letter for letter in "TZCYXS" if letter in axes)
    suits_imagej = is_ordered and image.palette is None and not image.has_alpha
    suits_imagej &= image.pixels.dtype.char in ("BHhf" if "S" not in axes else "B" * image.is_rgb)
    if suits_imagej and not is_ome:
        return _imagej_options(image, axes, count, microns)
    if image.pixels.dtype.name in ("int64", "uint64", "float16"):
        return {"metadata": {"axes": axes}}
    return _ome_options(image, axes, microns)


def _imagej_options(image: Image, axes: str, count: int, microns: list[float]) -> dict[str, Any]:
    metadata = {**image.metadata.get("imagej", {}), "axes": axes}
    slices = count * math.prod(image.shape[:-2])
    channels = image.channels.shape[-1] if "C" in axes else 1
    if len(np.atleast_1d(metadata.get("Labels", []))) != slices * channels:  # One for each plane.
        metadata.pop("Labels", None)
        metadata |= {"Labels": list(image.channel_names) * slices} if image.channel_names else {}
    elif isinstance(metadata["Labels"], str):
        metadata["Labels"] = [metadata["Labels"]]
    if isinstance(metadata.get("LUTs"), np.ndarray):
        metadata["LUTs"] = list(metadata["LUTs"].reshape(-1, 3, 256))
    if image.interval and "finterval" not in metadata:
        metadata["finterval"] = image.interval
    for key, text in metadata.items():  # TIFF's text is ASCII, and ImageJ reads Java's escapes.
        if isinstance(text, str) and key != "Info":
            metadata[key] = "".join(x if x.isascii() else f"\\u{ord(x):04X}" for x in text)
    found = {"imagej": True, "metadata": metadata}
    if microns:
        found["resolution"] = 1 / microns[0], 1 / microns[1]
        metadata |= {"unit": "um"} | ({"spacing": microns[2]} if image.rank == 3 else {})
    if (table := image.metadata.get("colormap")) is not None and table.shape[1] == 256:
        found["colormap"] = table  # ImageJ stretches a table of 256 over any depth.
    return found


def _ome_options(image: Image, axes: str, microns: list[float]) -> dict[str, Any]:
    metadata = {**image.metadata.get("ome", {}), "axes": axes}
    channels = metadata.pop("Channel", [{"Name": name} for name in image.channel_names])
    if len(channels) == (image.channels.shape[-1] if "C" in axes else 1):
        metadata["Channel"] = channels
    if image.interval:
        metadata |= {"TimeIncrement": image.interval, "TimeIncrementUnit": "s"}
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("XYZ", microns, strict=False)}
    return {"ome": True, "metadata": metadata | sizes}
