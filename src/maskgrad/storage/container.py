"""The safetensors file around a manifest and its tensors: version, checksum and atomic writing."""

import os
import reprlib
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from maskgrad.core.distributed import bytes_of
from maskgrad.errors import MaskError
from maskgrad.storage.bases import Fingerprint, decode_base, encode_base
from maskgrad.storage.manifest import FORMATS, Manifest
from maskgrad.storage.streams import Stream, layout, releasable

_FORMAT, _MANIFEST, _CHECKSUM = "maskgrad.format", "maskgrad.manifest", "maskgrad.crc32"
_BASE = "maskgrad.base"


@dataclass
class Draft:
    """A file that is yet to be written. It reads the model then, which must not have changed."""

    manifest: Manifest
    tensors: dict[str, Stream] = field(default_factory=dict)
    base: dict[str, Fingerprint] = field(default_factory=dict)


@dataclass
class Contents:
    """A file that has been opened. `release` frees the memory that reading it has taken so far."""

    manifest: Manifest
    tensors: dict[str, Tensor]
    base: dict[str, Fingerprint] | None
    """None if the file's record of its base is damaged."""
    release: Callable[[], None] | None = None


def seal(draft: Draft) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors of the file, to be kept inside a checkpoint of another kind."""
    metadata = _metadata(draft)
    tensors = {key: stream.stored().joined() for key, stream in draft.tensors.items()}
    return {**metadata, _CHECKSUM: checksum(metadata[_MANIFEST], tensors)}, tensors


def unseal(
    metadata: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    release: Callable[[], None] | None = None,
) -> Contents:
    """Undo `seal`, after checking the format and the checksum."""
    _check_format(metadata)
    text = metadata.get(_MANIFEST, "")
    if metadata.get(_CHECKSUM) != checksum(text, tensors, release):
        raise MaskError("its checksum does not match its content. Use an undamaged file.")
    base = decode_base(metadata.get(_BASE, "{}"))
    contents = Contents(Manifest.from_json(text), dict(tensors), base, release)
    for key in contents.manifest.complex:
        try:
            contents.tensors[key] = torch.view_as_complex(tensors[key].clone())
        except (KeyError, RuntimeError):
            raise MaskError(
                f"{key!r} is listed as complex, but has no pairs of floats. Use an undamaged file."
            ) from None
    return contents


def checksum(
    manifest: str, tensors: Mapping[str, Tensor], after_piece: Callable[[], None] | None = None
) -> str:
    """The CRC-32 of the manifest and of each tensor's name, type, shape and bytes."""
    value = zlib.crc32(manifest.encode())
    for _, data in _checked_bytes({key: Stream.of(tensor) for key, tensor in tensors.items()}):
        value = zlib.crc32(data, value)
        if after_piece:
            after_piece()
    return f"{value:08x}"


def _checked_bytes(
    tensors: Mapping[str, Stream],
) -> Iterator[tuple[str | None, bytes | memoryview]]:
    """What the checksum covers after the manifest: labels, and pieces with their tensor's key."""
    for key, (dtype, shape, pieces) in sorted(tensors.items()):
        yield None, f"{key} {str(dtype).removeprefix('torch.')} {list(shape)}".encode()
        yield from ((key, bytes_of(piece)) for piece in pieces())


def checked_path(path: object) -> Path:
    """`path` as a `Path`, if it can name a file."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise MaskError(f"path: got {reprlib.repr(path)}, expected the name of a file.")
    return Path(text)


def read_file(path: Path) -> Contents:
    """The tensors are mapped from the file, whose length safetensors checks against its header."""
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        problem = "is a folder" if os.path.isdir(path) else "there is no such file"
        raise MaskError(f"{problem}. Pass the path that mg.save wrote to.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        tensors, release = releasable(path, tensors)
    except MaskError:
        raise
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise MaskError(
            f"cannot be read as safetensors ({error}). Use a complete file that mg.save wrote. "
            "For a file of torch.save, pass its state_dict: mg.load(model, torch.load(path))."
        ) from error
    return unseal(metadata, tensors, release)


def write_file(draft: Draft, path: Path) -> None:
    """Replace `path` in one step, once the new file is complete and on the disk."""
    from safetensors import SafetensorError

    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise MaskError(f"{path}: is a folder or a device, expected the name of a file.")
    try:
        with tempfile.TemporaryDirectory(prefix=".maskgrad-", dir=target.parent) as folder:
            new = Path(folder, "draft")
            with new.open("wb") as file:
                _write(draft, file)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                new.chmod(stat.S_IMODE(target.stat().st_mode))
            new.replace(target)
    except (SafetensorError, OSError) as error:
        raise MaskError(
            f"{path}: could not be written ({getattr(error, 'strerror', None) or error}). Any "
            "earlier file is unchanged. Save into a folder that exists and has room."
        ) from error
    except KeyError as error:
        raise MaskError(
            f"{path}: safetensors cannot store the dtype {error}. Convert those tensors first."
        ) from error


def _metadata(draft: Draft) -> dict[str, str]:
    pairs = [key for key, stream in draft.tensors.items() if stream.dtype.is_complex]
    text = replace(draft.manifest, complex=pairs).to_json()
    metadata = {_FORMAT: str(draft.manifest.format), _MANIFEST: text}
    return {**metadata, _BASE: encode_base(draft.base)} if draft.base else metadata


def _write(draft: Draft, file: BinaryIO) -> None:
    """The header goes in last, when the checksum is known, whose length is fixed."""
    metadata = _metadata(draft)
    tensors = {key: stream.stored() for key, stream in draft.tensors.items()}
    _, places = layout({**metadata, _CHECKSUM: f"{0:08x}"}, tensors)
    value = zlib.crc32(metadata[_MANIFEST].encode())
    for key, data in _checked_bytes(tensors):
        value = zlib.crc32(data, value)
        if key is not None:
            file.seek(places[key])
            places[key] += file.write(data)
    file.seek(0)
    file.write(layout({**metadata, _CHECKSUM: f"{value:08x}"}, tensors)[0])


def _check_format(metadata: Mapping[str, str]) -> None:
    if _FORMAT not in metadata:
        raise MaskError(
            "has no masks, since mg.save did not write it. Load plain weights with "
            "model.load_state_dict(safetensors.torch.load_file(path))."
        )
    if metadata[_FORMAT] not in map(str, FORMATS):
        raise MaskError(
            f"has format {reprlib.repr(metadata[_FORMAT])}, expected at most {FORMATS[-1]}. "
            "Upgrade maskgrad."
        )
