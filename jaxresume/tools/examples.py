"""Copy the configs, the examples and the TPU scripts out of the installed package."""

import gzip
import io
import os
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from jaxresume import shipped
from jaxresume.errors import Refused
from jaxresume.messages import log
from jaxresume.storage import files

FOLDERS = ("configs", "examples", "tpu_scripts")
# jaxresume is on no package index, so remote machines install it from this archive.
SOURCE_ARCHIVE = "tpu_scripts/jaxresume-source.tar.gz"

_BUILD_FILES = ("pyproject.toml", "README.md", "constraints.txt")
# A fixed date gives the same archive each time. GNU tar warns of the date 0.
_ARCHIVE_DATE = 1_600_000_000


@dataclass(frozen=True)
class Copied:
    """The names of the files are relative to `folder`."""

    folder: str
    written: list[str] = field(default_factory=list)
    identical: list[str] = field(default_factory=list)  # were there already
    different: list[str] = field(default_factory=list)  # were there already, and were kept


def copy_examples(folder: str) -> Copied:
    """Write the files that `folder` does not have yet. No existing file is changed."""
    if "://" in folder:
        raise Refused(f"Cannot copy the examples to {folder}. Give a folder on this machine.")
    target = Path(files.resolve(folder))
    if target.resolve() == shipped.folder():
        raise Refused(f"{target} is where the examples come from. Give another folder.")
    contents = _read_examples()
    contents[SOURCE_ARCHIVE] = _archive(contents | _read_source())
    result = Copied(str(target))
    for name, content in contents.items():
        path = target / name
        try:
            if not os.path.lexists(path):
                _create(path, content, _mode(name))
                result.written.append(name)
            elif path.is_file() and path.read_bytes() == content:
                result.identical.append(name)
            else:
                result.different.append(name)
        except OSError as error:
            raise Refused(
                f"Cannot copy the examples to {error.filename or path}: {error.strerror}. Give a "
                "folder that can be written."
            ) from error
    if SOURCE_ARCHIVE in result.different:
        log.warning(
            f"{target / SOURCE_ARCHIVE} differs from the installed jaxresume, and remote machines "
            f"install that archive. To update it, move {target / 'tpu_scripts'} away and run this "
            "command again."
        )
    return result


def _read_examples() -> dict[str, bytes]:
    root = shipped.folder()
    for name in (*FOLDERS, *_BUILD_FILES):
        if not (root / name).exists():
            raise Refused(
                f"{root / name} is missing. Install jaxresume again, from a complete checkout, a "
                "wheel or a git URL."
            )
    paths = [path for name in FOLDERS for path in _files_below(root / name)]
    return _read(root, [path for path in paths if path != root / SOURCE_ARCHIVE])


def _read_source() -> dict[str, bytes]:
    """The other files that pip needs to build the package."""
    root, package = shipped.folder(), shipped.PACKAGE
    code = [path for path in _files_below(package) if not path.is_relative_to(shipped.IN_A_WHEEL)]
    return _read(root, [root / name for name in _BUILD_FILES]) | _read(package.parent, code)


def _files_below(folder: Path) -> list[Path]:
    paths = sorted(folder.rglob("*"))
    return [path for path in paths if path.is_file() and path.parent.name != "__pycache__"]


def _read(root: Path, paths: list[Path]) -> dict[str, bytes]:
    with files.reading(root):
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def _mode(name: str) -> int:
    # Decided by the name, because not every installer keeps the permissions in a wheel.
    is_script = os.path.dirname(name) == "tpu_scripts" and name.endswith(".sh")
    return 0o755 if is_script else 0o644


def _archive(contents: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = len(content), _mode(name), _ARCHIVE_DATE
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), compresslevel=6, mtime=_ARCHIVE_DATE)


def _create(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except BaseException:
        path.unlink()  # The next call would keep a partial file, as if the user had edited it.
        raise
