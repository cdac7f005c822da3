"""Lists the files of zip and tar archives, as `list_directory` lists them once extracted."""

import contextlib
import io
import lzma
import posixpath
import tarfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from iwml_jax.datasets.readers.entries import Entry, check_file_size, is_hidden, normalize_unicode
from iwml_jax.errors import UserError
from iwml_jax.storage.cache import get_cached_file, get_file_stamp

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_ZIP_ENCRYPTED_FLAG = 0x1
_CHUNK_BYTES = 2**20
_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)

# The stamp and the read function of each file, by its name in the archive.
type _Members = dict[str, tuple[tuple[int, int], Callable[[], bytes]]]


def has_archive_suffix(name: str) -> bool:
    """Returns whether `name` is that of a zip file or of a tar file, compressed or not."""
    return name.lower().endswith(_SUFFIXES)


@contextlib.contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise UserError(
            f"{path} uses an unsupported compression method. Extract it, and pass the directory."
        ) from error
    except _CORRUPTION_ERRORS as error:
        raise UserError(
            f"{path} is truncated, corrupt or not an archive. Download or create it again."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def _list_zip_members(path: Path) -> _Members:
    try:  # Info-ZIP and macOS write UTF-8 names without the flag that declares them
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(path)

    def read_member(member: zipfile.ZipInfo) -> bytes:
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise UserError(f"{path} is encrypted. Extract it, and pass the directory.")
        check_file_size(f"{member.filename} in {path}", member.file_size)
        with _translate_errors(path):
            return archive.read(member)

    return {
        member.filename: ((member.file_size, member.CRC), partial(read_member, member))
        for member in archive.infolist()
        if not member.filename.endswith(("/", "\\"))
    }


def _decompress_tar(path: Path) -> Path:
    """Returns an uncompressed tar file, because each backward seek restarts a decompressor."""
    with tarfile.open(path) as archive:
        stream = archive.fileobj
        if isinstance(stream, io.BufferedReader):
            return path
        stream.seek(0)
        key = (path.absolute(), get_file_stamp(path))
        chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
        return get_cached_file("archives", key, lambda file: file.writelines(chunks))


def _list_tar_members(path: Path) -> _Members:
    archive = tarfile.TarFile(_decompress_tar(path))
    members = {posixpath.normpath(member.name): member for member in archive}
    # `tarfile` stops without an error at a missing or corrupt header.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        archive.close()
        raise tarfile.ReadError("no end-of-archive marker")
    lock = threading.Lock()

    def read_member(member: tarfile.TarInfo) -> bytes:
        location = f"{member.name} in {path}"
        if member.islnk() or member.issym():  # `extractfile` would scan all members for each link
            directory = posixpath.dirname(member.name) if member.issym() else ""
            target = posixpath.normpath(posixpath.join(directory, member.linkname))
            member = members.get(target, member)
        check_file_size(location, member.size)
        with lock, _translate_errors(path):
            if not member.isfile() or (file := archive.extractfile(member)) is None:
                raise UserError(f"{location} does not link to a file. Extract the archive.")
            return file.read()

    weakref.finalize(read_member, archive.close)
    stamp = get_file_stamp(path)
    return {
        name: (stamp, partial(read_member, member))
        for name, member in members.items()
        if not member.isdir()
    }


def list_archive(path: Path) -> list[Entry]:
    """Lists the non-hidden files of an archive, each labelled with its directory."""
    list_members = _list_zip_members if path.suffix.lower() == ".zip" else _list_tar_members
    with _translate_errors(path):
        members = list_members(path)
    entries = []
    for name, (stamp, read) in members.items():
        parts = normalize_unicode(name).replace("\\", "/").split("/")
        parts = [part for part in parts if part not in ("", ".", "..")]
        if parts and not any(map(is_hidden, parts)):
            entries.append(Entry("/".join(parts[:-1]), parts[-1], f"{name} in {path}", stamp, read))
    return entries
