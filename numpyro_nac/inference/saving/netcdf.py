"""The layout of a fit's netCDF-4 file, and how it is written safely and checked when read.

The file's root has the format version as an attribute, and a variable, ``description``, whose
bytes are a JSON document. That document holds small values itself. It refers to the other arrays
by their paths in the file, and gives each a checksum, since netCDF does not notice damaged data.
"""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT_VERSION = 1
_VERSION_ATTRIBUTE = "numpyro_nac_format_version"


class Variable(NamedTuple):
    """An array, and how other readers of netCDF will see it."""

    values: np.ndarray
    name: str = "array"
    """The name to give it, as nearly as netCDF allows."""
    group: str = ""
    """The group that it goes in. The default is the file's root."""
    leading_axes: tuple[str, ...] = ()
    """The names of its first axes, which it shares with the group's other variables."""
    labels: Sequence[Sequence[str]] = ()
    """For each of its other axes, the labels along it. They may be left out altogether."""


def write_file(path: str | os.PathLike[str], document: Any, variables: Sequence[Variable]) -> None:
    """Write a JSON document and some arrays to one file, which appears whole or not at all."""
    import h5netcdf  # slow to import

    # HDF5 does not recover from a failed write, such as to a full disk, so it works in memory.
    content = io.BytesIO()
    with h5netcdf.File(content, "w") as file:
        file.attrs[_VERSION_ATTRIBUTE] = np.int32(FORMAT_VERSION)
        arrays = [
            [_add_variable(file, each), each.values.dtype.name, _checksum(each.values)]
            for each in variables
        ]
        text = json.dumps({"document": document, "arrays": arrays}).encode()
        _add_variable(file, Variable(np.frombuffer(text, np.uint8), "description"))
        file.attrs["description_crc32"] = np.int64(zlib.crc32(text))
    _replace_file(Path(path).expanduser().resolve(), content.getbuffer())


def read_file(path: str | os.PathLike[str]) -> tuple[Any, list[np.ndarray]]:
    """Return the document and the arrays that ``write_file`` was given.

    Raises:
        ValueError: If the file is damaged, is not a fit's, or has a newer format.
    """
    # h5netcdf would also read each variable's links to its axes. HDF5 keeps those with no checksum,
    # and they are not needed here.
    import h5py

    with Path(path).expanduser().open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                is_ours = _VERSION_ATTRIBUTE in file.attrs
                version = int(file.attrs[_VERSION_ATTRIBUTE].item()) if is_ours else None
                if version == FORMAT_VERSION:
                    checksum = file.attrs["description_crc32"].item()
                    content = json.loads(_read_array(file, "description", "u1", checksum).tobytes())
                    return content["document"], [_read_array(file, *x) for x in content["arrays"]]
        except Exception as error:  # What h5py raises depends on where the damage lies.
            raise ValueError(
                f"{os.fspath(path)!r} is damaged, or was not written by fit.save, so it cannot be "
                f"loaded ({error}). Restore it from a copy, or save the fit again."
            ) from error
    if version is None:
        raise ValueError(
            f"{os.fspath(path)!r} is not a saved fit, since it states no format version. load "
            "reads what fit.save wrote. Open ArviZ's own files with arviz.from_netcdf."
        )
    raise ValueError(
        f"{os.fspath(path)!r} has format version {version}, and this release of numpyro_nac reads "
        f"version {FORMAT_VERSION}. If a newer release saved it, upgrade numpyro_nac."
    )


def _add_variable(file: Any, variable: Variable) -> str:
    """Add an array and its axes to an open h5netcdf file, and return the array's path in it."""
    import h5py

    values, group = variable.values, file
    if variable.group:
        group = file.groups.get(variable.group) or file.create_group(variable.group)

    def add_axis(name: str, size: int, labels: Sequence[object] = ()) -> None:
        group.dimensions[name] = size
        if len(labels):
            dtype = h5py.string_dtype() if isinstance(labels[0], str) else np.int64
            group.create_variable(name, (name,), data=np.array(labels, dtype), dtype=dtype)

    axes = list(variable.leading_axes)
    for axis, size in zip(axes, values.shape, strict=False):
        if axis not in group.dimensions:
            add_axis(axis, size, range(size))
    name = _unused_name(variable.name[:60], group)  # netCDF allows a name 256 bytes
    for index, size in enumerate(values.shape[len(axes) :]):
        axes.append(_unused_name(f"{name}_dim_{index}", group))
        add_axis(axes[-1], size, variable.labels[index] if variable.labels else ())
    is_boolean = values.dtype == bool  # which netCDF lacks, and xarray restores from the attribute
    stored = group.create_variable(name, axes, data=values.view(np.int8) if is_boolean else values)
    if is_boolean:
        stored.attrs["dtype"] = "bool"
    return f"{variable.group}/{name}"


def _unused_name(wanted: str, group: Any) -> str:
    """Return a name close to ``wanted`` that netCDF accepts and the group does not yet use."""
    legal = re.sub(r"^\W|[/\x00-\x1f\x7f]|\s$|^$", "_", wanted)
    name, count = legal, 1
    while name in group.variables or name in group.dimensions:
        count += 1
        name = f"{legal}_{count}"
    return name


def _read_array(file: Any, path: str, dtype: str, checksum: int) -> np.ndarray:
    """Read one variable from an open h5py file, and check that it is what was written."""
    values = np.asarray(file[path][...], dtype)
    if _checksum(values) != checksum:
        raise ValueError(f"the variable {path} does not match its checksum")
    return values


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def _replace_file(path: Path, content: memoryview) -> None:
    """Write beside ``path`` and then rename, so that a failure leaves an older file as it was."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{str(path)!r} is a folder or a device. Pass the name of a file.")
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
