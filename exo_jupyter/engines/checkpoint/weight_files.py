"""The tensors in a model folder's safetensors files, as their headers describe them."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from exo_jupyter.config.model_files import choose_weights, names_in
from exo_jupyter.protocol.errors import DAMAGED_CHECKPOINT, LoadError
from exo_jupyter.protocol.files import read_json
from exo_jupyter.protocol.safetensors_header import header_length, read_header

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
OnProgress = Callable[[str, int, int], None]  # loading progress: what is being done, how much, of how much


@dataclass(frozen=True)
class TensorInfo:
    name: str
    file: Path
    dtype: str  # safetensors' own names: "BF16", "F16", "F32", "U32"...
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int


class _Metadata(msgspec.Struct):
    format: str


class Stamp(NamedTuple):
    """Tells one state of a file from another without reading it. Times are in nanoseconds."""

    inode: int
    size: int
    modified: int
    changed: int  # no program can set it back, but a new link or owner moves it too

    @classmethod
    def of(cls, file: Path) -> Self:
        found = file.stat()
        return cls(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    def has_contents_of(self, other: Self) -> bool:
        """Whether it is unchanged. The inode is left out: network file systems may renumber at any time."""
        return (self.size, self.modified) == (other.size, other.modified)


class WeightFiles:
    """Finds tensors by the files' headers. A bad file is an error only for whoever needs a tensor from it.

    Attributes:
        tensors: Every tensor whose header could be read, even in a truncated file.
        index: The file of each tensor according to the index, which also covers files that are unreadable.
        files: The intact weight files.
        damaged: What is wrong with each of the others.
        formats: The libraries that the headers name as their writers, such as "pt" and "mlx".
        stamps: How each file stood at the time `read_at`, just before its header was read.
    """

    def __init__(self, folder: Path, headers: Path | None = None, *, only: str = "") -> None:
        """`headers` may hold the beginnings of weight files that `folder` lacks, under the same names.

        `only` names the one file to read, in the place of the model's.
        """
        self.folder = folder
        self._headers = headers
        self.tensors: dict[str, TensorInfo] = {}
        self.files: list[Path] = []
        self.damaged: dict[Path, str] = {}
        self.formats: set[str] = set()
        self.stamps: dict[Path, Stamp] = {}
        self.read_at = time.time_ns()
        self.index: dict[str, Path] = {}
        for file in [folder / only] if only else self._choose():
            try:
                self._read_header(file)
            except OSError as error:
                self.damaged[file] = f"cannot be read ({error.strerror})"
            except ValueError as error:
                self.damaged[file] = str(error)
            else:
                self.files.append(file)

    def file_of(self, name: str) -> Path:
        """The file that holds a tensor: by its header if that was read, or else by the index."""
        return self.tensors[name].file if name in self.tensors else self.index[name]

    def require(self, name: str) -> TensorInfo:
        """The tensor `name`, whole, or a LoadError that names the tensor or file at fault."""
        info = self.tensors.get(name)
        if info:
            self._require_intact(info.file)
        elif self.index:
            self._require_intact(self.index.get(name))
        else:
            self.require_headers()
        if info is None:
            raise self.lacking(name)
        return info

    def lacking(self, name: str) -> LoadError:
        return LoadError(
            f"The checkpoint in {self.folder} lacks the tensor {name}, which its config.json calls for. "
            "Download or convert it again.",
            code=DAMAGED_CHECKPOINT,
        )

    def require_shape(self, name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
        if tuple(found) != tuple(wanted):
            raise LoadError(
                f"The tensor {name} in {self.folder} has the shape {tuple(found)}, but "
                f"config.json calls for {tuple(wanted)}. Download or convert it again.",
                code=DAMAGED_CHECKPOINT,
            )

    def refuse_unused(self, names: Collection[str]) -> None:
        """Raise LoadError if there are any such tensors, for which the model has no use."""
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise LoadError(
                f"The checkpoint in {self.folder} has tensors that its config.json does not call "
                f"for: {', '.join(sorted(names)[:3])}{more}. Check that the two belong to the same model."
            )

    def require_headers(self) -> None:
        """Raise LoadError for a file whose header cannot be read, since it may hold any tensor."""
        for file in sorted(self.damaged.keys() - {info.file for info in self.tensors.values()}):
            self._require_intact(file)

    def _choose(self) -> list[Path]:
        """Read the index, and return the model's files."""
        folder = self.folder
        names = {name for place in (folder, self._headers) if place for name in names_in(place)}
        chosen = choose_weights(str(folder), names, lambda name: read_json(folder / name))
        self.index = {tensor: folder / name for tensor, name in chosen.weight_map.items()}
        return [folder / name for name in chosen.files]

    def _require_intact(self, file: Path | None) -> None:
        if file in self.damaged:
            raise LoadError(
                f"{file} {self.damaged[file]}. Delete it and download or copy it again.",
                code=DAMAGED_CHECKPOINT,
            )

    def _read_header(self, file: Path) -> None:
        source = file if file.exists() or not self._headers else self._headers / file.name
        self.stamps[file] = Stamp.of(source)
        size = self.stamps[file].size
        with source.open("rb") as stream:
            if not (length := header_length(stream.read(8), size)):
                raise ValueError(f"is truncated or not a safetensors file: its {size:,} bytes hold no header")
            try:
                entries, metadata = read_header(stream, length)
            except ValueError as error:
                raise ValueError(f"has a damaged header ({error})") from None
        with contextlib.suppress(msgspec.DecodeError):
            self.formats.add(msgspec.json.decode(metadata, type=_Metadata).format)
        needed = 8 + length
        for name, entry in entries.items():
            begin, end = entry.data_offsets
            item = 4 if entry.dtype == "U32" else FLOAT_BYTES.get(entry.dtype)
            if not 0 <= begin <= end or (item and end - begin != item * math.prod(entry.shape)):
                raise ValueError(f"has a damaged header (the size of {name} does not match its shape)")
            if other := self.tensors.get(name):
                raise LoadError(
                    f"The tensor {name} is in both {other.file.name} and {file.name} of {self.folder}, and "
                    "there is no telling which is meant. Move the files of any earlier save out of that "
                    "folder, or save the model again."
                )
            offset = 8 + length + begin
            self.tensors[name] = TensorInfo(name, file, entry.dtype, entry.shape, offset, end - begin)
            needed = max(needed, 8 + length + end)
        if size < needed:
            raise ValueError(f"is truncated: it has {size:,} of {needed:,} bytes")
