"""Arrays and text in files: read as users have them, and written whole or not at all."""

from __future__ import annotations

import codecs
import difflib
import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from lowering.errors import IntentError
from lowering.ir.types import BF16, F8E4M3FN, F8E5M2, FROM_NUMPY, NumpyArray

ARRAY_FORMATS = (".npz", ".safetensors", ".npy")
_SAFETENSORS_TYPES = {
    {F8E4M3FN: "F8_E4M3", F8E5M2: "F8_E5M2"}.get(own, own.name.upper()): dtype for dtype, own in FROM_NUMPY.items()
}
_DAMAGED = (
    ValueError,
    EOFError,
    MemoryError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _unreadable(path: Path, error: OSError) -> IntentError:
    near = []
    if isinstance(error, FileNotFoundError) and os.access(path.parent, os.R_OK) and path.parent.is_dir():
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), 1, cutoff=0.75)
    advice = f"; did you mean '{path.with_name(near[0])}'?" if near else ""
    return IntentError(f"cannot read '{path}': {error.strerror or error}{advice}")


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise _unreadable(path, error) from None


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte order mark, which is what `>` writes in Windows PowerShell."""
    data = read_bytes(path)
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise IntentError(f"{path}:{line}: this is not UTF-8 text") from None


def split_member(spec: str) -> tuple[Path, str | None]:
    """`PATH` or `PATH:MEMBER`. Either part may hold colons itself, so the longest path that exists wins."""
    ends = [len(spec), *(k for k in range(len(spec) - 1, 0, -1) if spec[k] == ":")]
    fallback = next((k for k in ends if spec[:k].lower().endswith((*ARRAY_FORMATS, ".py"))), len(spec))
    end = next((k for k in ends if os.path.exists(os.path.expanduser(spec[:k]))), fallback)
    return Path(os.path.expanduser(spec[:end])), spec[end + 1 :] or None


def _choose(path: Path, members: Sequence[str], asked: str | None, default: str) -> str:
    name = asked or (members[0] if len(members) == 1 else default)
    if name in members:
        return name
    near = difflib.get_close_matches(name, members, 3) or members[:8]
    advice = f"write {default}={path}:NAME, with a name such as {', '.join(near)}" if near else "it is empty"
    raise IntentError(f"'{path}' has no array '{name}'; {advice}")


def _read_safetensors(path: Path, member: str | None, default: str) -> NumpyArray:
    """The library checks the header. It cannot give NumPy 8-bit floats, so the bytes are read here."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="np") as checked:
            name = _choose(path, checked.keys(), member, default)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        if entry["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"'{name}' holds {entry['dtype']}, which is no dtype of the language")
        dtype, shape = _SAFETENSORS_TYPES[entry["dtype"]], entry["shape"]
        return np.fromfile(file, dtype, math.prod(shape), offset=entry["data_offsets"][0]).reshape(shape)


def read_array(spec: str, default: str) -> NumpyArray:
    """An array from .npy, .npz or safetensors, known by content. In an archive, `default` is the member to look for."""
    path, member = split_member(spec)
    magic = read_bytes(path, 9)
    try:
        if magic.startswith(b"\x93NUMPY"):
            if member is not None:
                raise IntentError(f"'{path}' holds one array, and no member '{member}'")
            array = np.load(path, allow_pickle=False)
        elif magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with np.load(path, allow_pickle=False) as archive:
                if any(name.endswith(".pkl") for name in archive.files):
                    raise ValueError("pickle")
                array = archive[_choose(path, archive.files, member, default)]
            if not isinstance(array, np.ndarray):
                raise ValueError("this member is not an array")
        elif magic[8:] == b"{":
            array = _read_safetensors(path, member, default)
        else:
            raise ValueError("pickle" if magic.startswith(b"\x80") else "it is not a .npy, .npz or safetensors file")
    except OSError as error:
        raise _unreadable(path, error) from None
    except IntentError:
        raise
    except (OverflowError, TypeError):
        raise IntentError(f"cannot read '{path}': its header has a length that is no valid size of an array") from None
    except _DAMAGED as error:
        pickled = "pickle" in str(error)
        reason = "it holds a pickle, which could run any code; save plain arrays" if pickled else error
        raise IntentError(f"cannot read '{path}': {reason}") from None
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".intent-{secrets.token_hex(6)}.part")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise IntentError(f"cannot write '{path}': {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def check_destination(path: Path, names: Sequence[str]) -> None:
    """Whether these arrays can go to `path`: worth knowing before they are computed."""
    if path.suffix.lower() not in ARRAY_FORMATS:
        raise IntentError(f"cannot write '{path}': its name must end in {', '.join(ARRAY_FORMATS)}")
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise IntentError(f"'{path}' can hold one array, and the results are {', '.join(names)}: use .npz")
    if not path.parent.is_dir():
        raise IntentError(f"cannot write '{path}': there is no folder '{path.parent}'")


def write_arrays(path: Path, arrays: Mapping[str, NumpyArray]) -> dict[str, NumpyArray]:
    """Returns the arrays as stored. A float type that NumPy's users could not load becomes f32, which is exact."""
    check_destination(path, list(arrays))
    suffix = path.suffix.lower()
    widened = [F8E4M3FN.numpy, F8E5M2.numpy] + [BF16.numpy] * (suffix != ".safetensors")
    stored = {name: np.asarray(x, np.float32 if x.dtype in widened else None, "C") for name, x in arrays.items()}
    with replacing(path) as file:
        if suffix == ".safetensors":
            from safetensors.numpy import save

            file.write(save(stored))
        elif suffix == ".npy":
            np.save(file, next(iter(stored.values())))
        else:
            # np.savez takes names as keywords, and would mistake a result called `file` for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in stored.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    return stored
