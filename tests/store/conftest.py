import os

import pytest

import raykg
from stores import N_SHARD, SEED, grown_dataset, rich_dataset

# Set at collection, so that the shared Ray's workers inherit it. pyarrow's S3 client then asks no metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture
def small_tasks(monkeypatch):
    """Makes a few hundred triples take many chunks, slices and ranges, as a large graph does."""
    monkeypatch.setattr("raykg.store.prepare.TASK_BYTES", 12_000)


@pytest.fixture(scope="session")
def dataset():
    return rich_dataset()


@pytest.fixture(scope="session")
def store_path(cluster, dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raykg.store.prepare.TASK_BYTES", 12_000)
        raykg.prepare(dataset, path, N_SHARD, seed=SEED)
    return path


@pytest.fixture(scope="session")
def store_with_columns(cluster, tmp_path_factory):
    return raykg.prepare(grown_dataset(), tmp_path_factory.mktemp("columns"), N_SHARD, seed=SEED)


@pytest.fixture
def store(store_path):
    return raykg.open_store(store_path)
