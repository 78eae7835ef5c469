"""The safetensors file around a manifest and its tensors: version, checksum and atomic writing."""

import os
import reprlib
import stat
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from maskgrad.core.distributed import bytes_of
from maskgrad.errors import MaskError
from maskgrad.storage.manifest import FORMATS, Manifest

_FORMAT, _MANIFEST, _CHECKSUM = "maskgrad.format", "maskgrad.manifest", "maskgrad.crc32"


@dataclass
class Contents:
    """A file in memory."""

    manifest: Manifest
    tensors: dict[str, Tensor]


def seal(contents: Contents) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata and the tensors as safetensors takes them."""
    tensors, storages = {}, set()
    for key, tensor in contents.tensors.items():
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[key] = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    pairs = [key for key, tensor in contents.tensors.items() if tensor.is_complex()]
    text = replace(contents.manifest, complex=pairs).to_json()
    number = str(contents.manifest.format)
    return {_FORMAT: number, _MANIFEST: text, _CHECKSUM: checksum(text, tensors)}, tensors


def unseal(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Contents:
    """Undo `seal`, after checking the format and the checksum."""
    _check_format(metadata)
    text = metadata.get(_MANIFEST, "")
    if metadata.get(_CHECKSUM) != checksum(text, tensors):
        raise MaskError("its checksum does not match its content. Use an undamaged file.")
    contents = Contents(Manifest.from_json(text), dict(tensors))
    for key in contents.manifest.complex:
        try:
            contents.tensors[key] = torch.view_as_complex(tensors[key].clone())
        except (KeyError, RuntimeError):
            raise MaskError(
                f"{key!r} is listed as complex, but has no pairs of floats. Use an undamaged file."
            ) from None
    return contents


def checksum(manifest: str, tensors: Mapping[str, Tensor]) -> str:
    """The CRC-32 of the manifest and of each tensor's name, type, shape and bytes."""
    value = zlib.crc32(manifest.encode())
    for key, tensor in sorted(tensors.items()):
        label = f"{key} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        value = zlib.crc32(bytes_of(tensor), zlib.crc32(label.encode(), value))
    return f"{value:08x}"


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
    except MaskError:
        raise
    except (SafetensorError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise MaskError(
            f"cannot be read as safetensors ({error}). Use a complete file that mg.save wrote."
        ) from error
    return unseal(metadata, tensors)


def write_file(contents: Contents, path: Path) -> None:
    """Replace `path` in one step, once the new file is complete and on the disk."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    metadata, tensors = seal(contents)
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise MaskError(f"{path}: is a folder or a device, expected the name of a file.")
    try:
        # A folder, so that whatever a killed safetensors leaves behind lies in one place.
        with tempfile.TemporaryDirectory(prefix=".maskgrad-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch()
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            save_file(tensors, draft, metadata)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)
    except (SafetensorError, OSError) as error:
        raise MaskError(
            f"{path}: could not be written ({getattr(error, 'strerror', None) or error}). Any "
            "earlier file is unchanged. Save into a folder that exists and has room."
        ) from error
    except KeyError as error:
        raise MaskError(
            f"{path}: safetensors cannot store the dtype {error}. Convert those tensors first."
        ) from error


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
