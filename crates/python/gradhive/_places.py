"""Turns the paths that a user gives under a scheduler into ones that every slot can use."""

import getpass
import os
import posixpath
from dataclasses import dataclass

from . import _native
from ._native import Error
from ._tables import StrPath, text_of


@dataclass(frozen=True)
class Places:
    """Reads a path as Hadoop does: one with no scheme is in the default file system."""

    # None if it is the local disk.
    default_url: str | None = None
    # Whose home a relative path starts from.
    user: str = ""

    @classmethod
    def from_hadoops_files(cls) -> "Places":
        if (url := _native.default_file_system()) is None:
            return cls()
        return cls(url, os.environ.get("HADOOP_USER_NAME") or getpass.getuser())

    def shared(self, path: StrPath, name: str) -> str:
        """`path` as every slot can use it, whatever its working folder."""
        if not isinstance(path, str | os.PathLike) or not (text := text_of(path)):
            raise Error(f"`{name}` must be a path or a URL, not {path!r}")
        if text.startswith("hdfs:/") and not text.startswith("hdfs://"):
            # That is how Hadoop prints it.
            text = "hdfs://" + text.removeprefix("hdfs:")
        if text.startswith("file:/"):
            return os.path.abspath("/" + text.removeprefix("file:").lstrip("/"))
        if (
            self.default_url
            and self.default_url.startswith("hdfs:")
            and text.startswith("hdfs:///")
        ):
            text = self.default_url.rstrip("/") + text.removeprefix("hdfs://")
        if "://" in text:
            return _usable(text, name)
        # A plugin's code is always on a disk.
        if self.default_url is None or name == "model_zoo":
            return os.path.abspath(text)
        from_root = posixpath.normpath(posixpath.join("/user", self.user, text))
        url = _usable(self.default_url.rstrip("/") + from_root, name)
        if os.path.exists(text) and not _native.exists(url):
            raise Error(
                f"`{name}` has no scheme, so it means {url}, but only this machine's disk has "
                f"{text}; write that URL, or file://{os.path.abspath(text)}"
            )
        return url


def _usable(url: str, name: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("hdfs", "s3", "s3a"):
        raise Error(
            f"gradhive can't use {scheme}://; for `{name}`, give an hdfs:// or s3:// URL, "
            "or a file:// URL of a path that all machines have mounted"
        )
    return f"{'s3' if scheme == 's3a' else scheme}://{rest.rstrip('/')}"
