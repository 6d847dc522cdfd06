"""A store that is not as it was written."""

import json
import pickle
import shutil

import pytest

import raykg
from helpers import rigid_sampler
from raykg.store.manifest import _checksum
from raykg.store.store import looks_like_store


@pytest.fixture
def copy(store_path, tmp_path):
    return shutil.copytree(store_path, tmp_path / "copy")


def flip_a_bit(copy, name):
    (file,) = copy.glob(f"data-*/{name}")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def edit_manifest(copy, reseal=False, **changes):
    content = {**json.loads((copy / "manifest.json").read_text()), **changes}
    if reseal:
        del content["checksum"]
        content["checksum"] = _checksum(content)
    (copy / "manifest.json").write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["test.by-head.0002.neg_tails.arrow", "entity-labels.000000.arrow"])
def test_a_truncated_or_missing_file_is_named_on_opening(copy, name):
    (file,) = copy.glob(f"data-*/{name}")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{name}' is damaged: it has .* bytes, not"):
        raykg.open_store(copy)
    file.unlink()
    with pytest.raises(ValueError, match=f"{name}' is damaged: it is missing"):
        raykg.open_store(copy)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("entity-labels.000000.arrow", lambda store: store.entity_dict),
        ("sharding.entity_to_idx.arrow", lambda store: store.sharding.entity_to_idx),
        ("train.by-tail.0001.triples.arrow", lambda store: raykg.degree_weights(store.triples("train"))),
        ("train.by-head.0002.position.arrow", lambda store: store.triples("train").triple_sort_idx),
    ],
)
def test_an_altered_file_is_named_on_use_and_on_opening(copy, name, use):
    store = raykg.open_store(copy)
    flip_a_bit(copy, name)
    for action in (use, lambda store: store.verify(), lambda _: raykg.open_store(copy)):
        with pytest.raises(ValueError, match=f"{name}' is damaged: its checksum"):
            action(store)


def test_an_actor_names_an_altered_file(copy):
    sampler = rigid_sampler(raykg.open_store(copy).triples("train"), shard_bs=12)
    flip_a_bit(copy, "train.by-head.0001.triples.arrow")
    with raykg.Loader(sampler, num_actors=1) as loader, pytest.raises(
        ValueError, match=r"0001\.triples\.arrow' is dam"
    ):
        next(iter(loader))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "has format version 4, and this raykg reads up to version 3; upgrade"),
        ({"format": "other"}, "is not the manifest of a raykg store"),
        ({"n_entity": 62}, "is damaged: its checksum"),
        ({"splits": [], "reseal": True}, "is damaged: its fields"),
        ({"data_folder": "../elsewhere", "reseal": True}, "is damaged: .*no plain file name"),
    ],
)
def test_an_altered_manifest_is_named(copy, changes, message):
    edit_manifest(copy, **changes)
    with pytest.raises(ValueError, match=rf"manifest\.json' {message}"):
        raykg.open_store(copy)


def test_a_truncated_or_missing_manifest_is_named(copy):
    (copy / "manifest.json").write_text('{"format": "raykg-st')
    with pytest.raises(ValueError, match=r"manifest\.json' is damaged: it is no JSON"):
        raykg.open_store(copy)
    (copy / "manifest.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"there is no store at .*manifest\.json"):
        raykg.open_store(copy)


def test_a_handle_notices_that_its_store_was_replaced_or_is_out_of_reach(copy):
    handle = pickle.dumps(raykg.open_store(copy).triples("train"))
    edit_manifest(copy, reseal=True, seed=99)
    with pytest.raises(ValueError, match="has changed since the store was opened"):
        len(pickle.loads(handle))
    shutil.rmtree(copy)
    with pytest.raises(FileNotFoundError, match="every node"):
        len(pickle.loads(handle))


def test_a_store_without_its_data_is_still_known_for_one(copy):
    shutil.rmtree(*copy.glob("data-*"))
    assert looks_like_store(str(copy))


def test_a_users_folder_is_never_taken_for_a_leftover(dataset, tmp_path):
    mine = tmp_path / "data-2024010120241231" / "train.arrow"
    mine.parent.mkdir()
    mine.touch()
    with pytest.raises(FileExistsError, match="is not empty"):
        raykg.prepare(dataset, tmp_path, 2)
    assert mine.exists()
