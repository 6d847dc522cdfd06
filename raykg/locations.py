"""Local paths and URIs. A URI may hold a secret key, which no message must show."""

from __future__ import annotations

import functools
import os
import re
from urllib.parse import quote

from pyarrow import fs

_OPTIONS = r"\?[\w&-]+=.*"  # Any other `?` is a wildcard.
_KEYS_AND_OPTIONS = re.compile(rf"(?<=://)[^/@]*:.*@|{_OPTIONS}", re.DOTALL)
_PARTS_OF_URI = re.compile(rf"(.*?://[^/?]*)(/.*?)({_OPTIONS})?", re.DOTALL)
_SLASH_IN_SECRET = re.compile(r"s3://[^/@]*:[^@]*/.*@")


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    """The filesystem, and the path on it, which means the same in any working directory."""
    if "://" in location:
        return _connect(location)
    return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))


def redacted(location: str) -> str:
    """Without a URI's keys and options."""
    return _KEYS_AND_OPTIONS.sub("", location) if "://" in location else location


@functools.lru_cache(maxsize=16)
def _connect(uri: str) -> tuple[fs.FileSystem, str]:
    if _SLASH_IN_SECRET.match(uri):  # pyarrow might take the rest of the secret for a path, and show that.
        raise ValueError(f"the secret key in {redacted(uri)!r} has a '/', which a URI must spell as '%2F'")
    # A glob's `?` and `[`, and a name's `#` or space, are part of the path. What is escaped already stays so.
    parts = _PARTS_OF_URI.fullmatch(uri)
    escaped = parts[1] + quote(parts[2], safe="/%:@=") + (parts[3] or "") if parts else uri
    try:
        filesystem, path = fs.FileSystem.from_uri(escaped)
    except ValueError as error:
        raise ValueError(str(error).replace(escaped, redacted(uri))) from None
    return filesystem, path
