"""List the files in a folder or a zip. Archives are read in place, and never unpacked to disk."""

import io
import re
import time
import unicodedata
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools.course.files import CourseError

MEGABYTE = 1_000_000
CLASS_LIMIT, STUDENT_LIMIT = 2_000 * MEGABYTE, 100 * MEGABYTE
MAX_ENTRIES = 20_000
CLUTTER = re.compile(r"\.\S|__MACOSX")  # ". Ada" is a student whose other name is a placeholder


@dataclass(frozen=True)
class File:
    """A file on disk or in an archive. ``modified`` is in seconds since 1970."""

    parts: tuple[str, ...]
    size: int
    modified: float
    read: Callable[[], bytes]
    path: Path | None = None

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def is_zip(self) -> bool:
        return self.name.lower().endswith(".zip")

    def __str__(self) -> str:
        return "/".join(self.parts)


def on_disk(root: Path) -> list[File]:
    """The files under a folder, or the one file that ``root`` is."""
    paths, base = (root.rglob("*"), root) if root.is_dir() else ([root], root.parent)
    return _visible(
        File(
            path.relative_to(base).parts,
            path.stat().st_size,
            path.stat().st_mtime,
            path.read_bytes,
            path,
        )
        for path in paths
        if path.is_file()
    )


def unzip(file: File, limit: int) -> list[File]:
    """The files in an archive, which its index must show to be within ``limit`` bytes."""
    too_large = CourseError(
        f"{file.name} is over the limit of {limit // MEGABYTE:,} MB unpacked, "
        f"or of {MAX_ENTRIES:,} files"
    )
    if file.size > limit:
        raise too_large
    try:
        archive = zipfile.ZipFile(file.path or io.BytesIO(file.read()))
    except Exception as error:  # damage, a password and odd compression each raise their own
        raise CourseError(f"{file.name} cannot be read as a zip: {error}") from None
    entries = archive.infolist()
    if len(entries) > MAX_ENTRIES or sum(entry.file_size for entry in entries) > limit:
        raise too_large
    return _visible(
        File(_parts(entry), entry.file_size, _modified(entry), partial(_read, archive, entry))
        for entry in entries
        if not entry.filename.endswith(("/", "\\"))
    )


def _parts(entry: zipfile.ZipInfo) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", entry.filename))
    return tuple(part for part in parts if part not in ("", "."))


def _modified(entry: zipfile.ZipInfo) -> float:
    return time.mktime((*entry.date_time, 0, 0, -1))


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Read no more than the index promised, which Python can ensure for these two methods."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CourseError("it is not compressed in the usual way")
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _visible(files: Iterable[File]) -> list[File]:
    """Leave out what Jupyter and file managers add: checkpoints and the like."""
    kept = [file for file in files if file.parts and not any(map(CLUTTER.match, file.parts))]
    return sorted(kept, key=lambda file: file.parts)
