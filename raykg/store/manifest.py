"""The JSON file that makes a folder a store, and reading the files that it lists. See docs/store.md."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raykg.caching import cached_property
from raykg.checks import frozen
from raykg.folders import Draft, FileChecksum, Folder
from raykg.graph.shards import HEAD, TAIL
from raykg.ids.arrays import to_numpy
from raykg.readers.interface import extra_column

FORMAT, VERSIONS = "raykg-store", (1, 2, 3)
MANIFEST = "manifest.json"
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
SPLIT_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
MAX_SHARDS = 1024  # the manifest counts the triples of every pair of shards

TYPES_FILE = "entity-types.arrow"
CANDIDATES = {HEAD: "neg_heads", TAIL: "neg_tails"}

_KEYS_SINCE = {2: ("extra", "type_names"), 3: ("time", "features", "false_triples")}
_MAPPED_BYTES_VERIFIED = 1 << 30  # a larger feature is hashed only by `verify`, since every actor would read it whole


def shard_file(split: str, side: int, shard: int, column: str) -> str:
    """One column of the triples whose `side`, HEAD or TAIL, is on `shard`."""
    return f"{split}.by-{'head' if side == HEAD else 'tail'}.{shard:04}.{column}.arrow"


def shared_candidates_file(split: str, column: str) -> str:
    """Names the file with the candidates that all of a split's triples share."""
    return f"{split}.{column}.arrow"


def false_triples_file(split: str) -> str:
    """Names the file with a split's false triples."""
    return f"{split}.false_triples.arrow"


def feature_file(place: int) -> str:
    """Names the file of the feature at this place in the manifest, since its own name may hold any character."""
    return f"feature_{place}.npy"


def sharding_file(table: str) -> str:
    """Names the file with one of the sharding's tables."""
    return f"sharding.{table}.arrow"


def label_file(kind: str, number: int) -> str:
    """One of the files with the labels of a `kind`: "entity", "relation", or one of the `stored_names`."""
    return f"{kind}-labels.{number:06}.arrow"


def stored_names(extra: Iterable[str]) -> dict[str, str]:
    """Maps the `extra_column` of each name to what file names call it, since its own name may hold any character."""
    return {extra_column(name): f"extra_{place}" for place, name in enumerate(extra)}


class StoredSplit(NamedTuple):
    """What the manifest says of one split."""

    counts: list[list[int]]
    """[head shard, tail shard]"""
    digests: list[str]
    """Of each by-head file's triples, for a loader's fingerprint."""
    candidates: dict[str, int]
    """The width of `neg_heads` and `neg_tails`, where each triple has its own."""


class StoredColumn(NamedTuple):
    """What the manifest says of one extra column."""

    dtype: str
    n_label: int | None
    """How many values its ids stand for, or None if it holds numbers."""


class Manifest(NamedTuple):
    """All that a store says about itself. The fields are the keys of the JSON file, which docs/store.md explains."""

    data_folder: str
    n_entity: int
    n_relation_type: int
    type_offsets: dict[str, int] | None
    seed: int
    n_duplicates_removed: int
    shard_counts: list[int]
    entity_type_counts: list[list[int]] | None
    sharding_digest: str
    splits: dict[str, StoredSplit]
    files: dict[str, FileChecksum]
    extra: dict[str, StoredColumn] | None = None
    """Since version 2: the extra columns, if there are any."""
    type_names: list[str] | None = None
    """Since version 2: the names of the types, if they are no ranges and so are in `TYPES_FILE`."""
    time: dict[str, str | None] | None = None
    """Since version 3: the "unit" of the column "time", if the graph has a time."""
    features: dict[str, dict[str, Any]] | None = None
    """Since version 3: each feature's "dtype" and "shape", if there are any."""
    false_triples: dict[str, int] | None = None
    """Since version 3: how many false triples there are, for the splits that have them."""

    @property
    def version(self) -> int:
        """The oldest format version that can hold this store, so that earlier releases open what they can."""
        used = (since for since, keys in _KEYS_SINCE.items() if any(getattr(self, key) is not None for key in keys))
        return max(used, default=1)

    def stored_name(self, name: str) -> str:
        """Returns what file names call the extra column `name`."""
        return stored_names(self.extra or ())[extra_column(name)]

    @property
    def checksum(self) -> str:
        """A hash of everything in the manifest, and through it of every file."""
        return _checksum(self._content())

    def _content(self) -> dict[str, Any]:
        files = {name: checksum._asdict() for name, checksum in sorted(self.files.items())}
        splits = {name: split._asdict() for name, split in self.splits.items()}
        content = {"format": FORMAT, "version": self.version, **self._asdict(), "splits": splits, "files": files}
        content["extra"] = self.extra and {name: column._asdict() for name, column in self.extra.items()}
        later = {key for since, keys in _KEYS_SINCE.items() if since > self.version for key in keys}
        return {key: value for key, value in content.items() if key not in later}

    def publish(self, folder: Folder, draft: Draft) -> None:
        """Turns `folder`, whose `draft` must hold all the data, into a store in one step."""
        self.check_sizes(folder)
        with draft.files.writing(MANIFEST) as file:
            file.write(json.dumps({**self._content(), "checksum": self.checksum}, indent=1).encode() + b"\n")
        draft.publish(MANIFEST)

    def check_sizes(self, folder: Folder) -> None:
        """Raises a `ValueError` that names the first listed file that is missing or has another size."""
        data = folder / self.data_folder
        sizes = data.sizes()
        for name, checksum in self.files.items():
            data.check_size(name, sizes.get(name), checksum)

    @classmethod
    def read(cls, folder: Folder) -> Manifest:
        """Reads the manifest in `folder`. One that is absent is a `FileNotFoundError`, and a bad one a `ValueError`."""
        content = _parse(folder)
        if content.pop("checksum", None) != _checksum(content):
            raise folder.damaged(MANIFEST, "its checksum does not match its content")
        version, _ = content.pop("version"), content.pop("format")
        try:
            splits = {name: StoredSplit(**split) for name, split in content.pop("splits").items()}
            files = {name: FileChecksum(**checksum) for name, checksum in content.pop("files").items()}
            if content.get("extra"):
                content["extra"] = {name: StoredColumn(**column) for name, column in content["extra"].items()}
            manifest = cls(**content, splits=splits, files=files)
            if not (DATA_FOLDER.fullmatch(manifest.data_folder) and all(map(SPLIT_NAME.fullmatch, splits))):
                raise TypeError("a name is no plain file name")
        except (AttributeError, KeyError, TypeError) as error:
            raise folder.damaged(MANIFEST, f"its fields are not those of version {version} ({error})") from error
        return manifest


def _parse(folder: Folder) -> dict[str, Any]:
    try:
        content = json.loads(folder.read(MANIFEST).to_pybytes())
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"there is no store at {str(folder)!r}: {folder.describe(MANIFEST)} does not exist. "
            "`raykg prepare` makes one, and writes that file last"
        ) from None
    except (ValueError, RecursionError) as error:
        raise folder.damaged(MANIFEST, f"it is no JSON ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{folder.describe(MANIFEST)} is not the manifest of a raykg store")
    # Before the checksum, which a later version may work out differently.
    if content.get("version") not in VERSIONS:
        raise ValueError(
            f"{folder.describe(MANIFEST)} has format version {content.get('version')!r}, and this raykg reads "
            f"up to version {VERSIONS[-1]}; upgrade raykg"
        )
    return content


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


# An array that is in use in this process is neither fetched nor checked again.
_in_use: weakref.WeakValueDictionary[tuple[Folder, str], NDArray[Any]] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StoreFiles:
    """It pickles to the store's location and its manifest's checksum, so a store that was replaced is noticed."""

    folder: Folder
    checksum: str

    @classmethod
    def open(cls, folder: Folder) -> StoreFiles:
        """Reads the manifest, and checks that every file has its size."""
        manifest = Manifest.read(folder)
        manifest.check_sizes(folder)
        files = cls(folder, manifest.checksum)
        vars(files)["manifest"] = manifest
        return files

    @cached_property
    def manifest(self) -> Manifest:
        """The manifest, which each process reads for itself."""
        return _manifest_again(self.folder, self.checksum)

    @property
    def _data(self) -> Folder:
        return self.folder / self.manifest.data_folder

    def verify(self) -> None:
        """Checks every file's checksum."""
        for name, checksum in self.manifest.files.items():
            if name.endswith(".npy"):
                self.mapped(name, always_verify=True)
            else:
                self._data.read_verified(name, checksum)

    def mapped(self, name: str, always_verify: bool = False) -> NDArray[Any]:
        """Maps a .npy file, read-only. From object storage, it maps a temporary copy, which goes with the array."""
        data, checksum = self._data, self._checksum_of(name)
        open_local: Any = partial(open, (data / name).path, "rb") if data.uri is None else tempfile.TemporaryFile
        with data.reading(name) as source, open_local() as file:
            if data.uri is not None:
                shutil.copyfileobj(source, file, 16 << 20)
                file.seek(0)
            data.check_size(name, source.size(), checksum)
            content = np.memmap(file, mode="r")
            if always_verify or checksum.size <= _MAPPED_BYTES_VERIFIED:
                data.check_hash(name, content.data, checksum)
            try:
                file.seek(0)
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                return content[file.tell() :].view(dtype).reshape(shape)
            except ValueError as error:
                raise data.damaged(name, f"its header does not describe it ({error})") from None

    def _checksum_of(self, name: str) -> FileChecksum:
        if name not in self.manifest.files:
            raise self.folder.damaged(MANIFEST, f"it does not list {name!r}")
        return self.manifest.files[name]

    def column(self, name: str) -> pa.Array:
        """Reads a file, checks it, and returns its one column."""
        return read_column(self._data, name, self._checksum_of(name))

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A file's column, read-only."""
        key = self._data, name
        owner = _in_use.get(key)
        if owner is None:
            array = to_numpy(self.column(name))
            if array.shape != shape:
                raise self._data.damaged(name, f"its shape is {list(array.shape)}, not the manifest's {list(shape)}")
            # Views keep only the array that owns the memory alive, not the ones in between.
            _in_use[key] = owner = array.base if isinstance(array.base, np.ndarray) else array
        return frozen(owner.reshape(shape))

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "checksum": self.checksum}


def read_column(data: Folder, name: str, checksum: FileChecksum) -> pa.Array:
    """The one column of a file's one record batch."""
    return pa.ipc.open_file(data.read_verified(name, checksum)).get_batch(0).column(0)


@lru_cache(maxsize=8)
def _manifest_again(folder: Folder, checksum: str) -> Manifest:
    try:
        manifest = Manifest.read(folder)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{folder.describe(MANIFEST)} has gone, or this machine cannot see it. On a cluster, a store must be on "
            "object storage or on a filesystem that every node has at the same path"
        ) from error
    if manifest.checksum != checksum:
        raise ValueError(f"{folder.describe(MANIFEST)} has changed since the store was opened; open it again")
    return manifest
