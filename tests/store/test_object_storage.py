"""Input and store on an S3 server that runs on loopback."""

import os
import socket
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
from pyarrow import fs

import raykg
from forking import in_forked_child
from helpers import assert_same_steps, eventually, in_process, one_epoch, random_triples, rigid_sampler
from raykg.cli.main import main
from raykg.folders import Folder
from raykg.store.prepare import new_data_folder
from stores import FIXTURE_WITH_FEATURES, N_SHARD, SEED, assert_holds, assert_reads_alike, in_memory, write_rows

pytest.importorskip("moto")

SECRET = "dummy-secret"


class Bucket:
    def __init__(self, port):
        self._options = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        self.filesystem, _ = fs.FileSystem.from_uri(f"{self.uri('')}&allow_bucket_creation=true")
        self.filesystem.create_dir("graphs")

    def uri(self, path):
        return f"s3://dummy-key:{SECRET}@graphs/{path}?{self._options}"

    def put(self, path, content):
        with self.filesystem.open_output_stream(f"graphs/{path}") as file:
            file.write(content)

    def files(self, path):
        found = self.filesystem.get_file_info(fs.FileSelector(f"graphs/{path}", allow_not_found=True, recursive=True))
        return {info.base_name: info.path[len("graphs/") :] for info in found if info.is_file}


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def bucket(cluster):
    assert ray.get(ray.remote(lambda: os.environ.get("AWS_EC2_METADATA_DISABLED")).remote()) == "true"
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            assert eventually(lambda: is_listening(port), 120)
            yield Bucket(port)
        finally:
            server.kill()


def test_a_store_is_prepared_served_and_checked_there(bucket, tmp_path, capsys):
    file = write_rows(tmp_path / "train.tsv", [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(300)])
    bucket.put("raw/train.tsv", file.read_bytes())
    assert main(["prepare", bucket.uri("raw"), bucket.uri("store"), f"--shards={N_SHARD}", f"--seed={SEED}"]) == 0
    out, err = capsys.readouterr()
    assert "s3://graphs/store: 3 shards" in out
    assert SECRET not in out + err

    store, dataset = raykg.open_store(bucket.uri("store")), raykg.KGDataset.read(file)
    files = bucket.files("store")
    assert set(files) == {"manifest.json", *store._files.manifest.files}
    assert_holds(store, dataset)
    samplers = [
        rigid_sampler(triples, shard_bs=12, hrt_freq_weighting=True)
        for triples in (store.triples("train"), in_memory(dataset))
    ]
    with raykg.Loader(samplers[0], num_actors=1) as loader:
        assert_same_steps(one_epoch(loader), one_epoch(in_process(samplers[1])))

    with pytest.raises(FileExistsError, match="s3://graphs/store' holds a store already"):
        raykg.prepare(file, bucket.uri("store"), 2)
    name = "relation-labels.000000.arrow"
    bucket.put(files[name], bytes(store._files.manifest.files[name].size))
    with pytest.raises(ValueError, match=rf"\A's3://graphs/store/data-\w+/{name}' is damaged: its checksum"):
        len(raykg.open_store(bucket.uri("store")).relation_dict)


def test_a_failed_preparation_leaves_nothing_there(bucket):
    bucket.put("bad/train.tsv", b"a\tr\tb\n" * 30)
    bucket.put("bad/test.tsv", b"a\tr\tb\n" * 30 + b"a\tr\n")
    with pytest.raises(ValueError, match=r"test\.tsv', line 31"):
        raykg.prepare(bucket.uri("bad"), bucket.uri("failed"), 2, header=False)
    assert not bucket.files("failed")
    with pytest.raises(FileNotFoundError, match="there is no store at 's3://graphs/failed'"):
        raykg.open_store(bucket.uri("failed"))


@pytest.mark.parametrize("path", ["absent", "blank"])
def test_a_readers_error_shows_no_key(bucket, path):
    bucket.put("blank/train.tsv", b"\n")
    with pytest.raises((FileNotFoundError, ValueError), match=f"'s3://graphs/{path}'") as caught:
        raykg.KGDataset.read(bucket.uri(path))
    assert SECRET not in str(caught.value)


def test_a_second_preparation_leaves_a_running_one_alone_and_tidies_up_after_a_dead_one(bucket):
    def die_half_way():
        with new_data_folder(folder):
            os._exit(0)

    folder, triples = Folder.at(bucket.uri("contested")), random_triples(30)
    with new_data_folder(folder) as draft:
        bucket.put(f"contested/{draft.name}/entity-labels.000000.arrow", b"work")
        refusal = in_forked_child(lambda: raykg.prepare(triples, bucket.uri("contested"), 1))
        assert "another prepare is writing to 's3://graphs/contested'" in str(refusal)
        assert "entity-labels.000000.arrow" in bucket.files("contested")
    with pytest.raises(EOFError):
        in_forked_child(die_half_way)
    (claim,) = bucket.files("contested")
    assert in_forked_child(lambda: raykg.prepare(triples, bucket.uri("contested"), 1).splits) == {"train": 30}
    assert not [name for name in bucket.files("contested") if name.startswith(claim[:8])]


def test_files_that_are_too_large_for_one_copy_are_published(bucket, monkeypatch):
    class NoCopies:
        """As S3 is for a file above 5 GiB."""

        def __getattr__(self, name):
            return getattr(bucket.filesystem, name)

        def move(self, *_):
            raise OSError("The specified copy source is larger than the maximum allowable size")

    monkeypatch.setattr(Folder, "_filesystem", NoCopies())
    monkeypatch.setattr("raykg.folders._BYTES_AT_A_TIME", 1000)
    graph = raykg.KGDataset.read(random_triples(30))
    graph.save(bucket.uri("large"))
    assert (raykg.KGDataset.read(bucket.uri("large")).triples["train"] == graph.triples["train"]).all()
    for value in (1.0, 2.0):
        tables = np.full((graph.n_entity, 2), value), np.full((graph.n_relation_type, 2), value)
        raykg.save_embeddings(bucket.uri("vectors"), graph, *tables)
    assert set(bucket.files("vectors")) == {"entities.parquet", "relations.parquet"}
    saved = pq.read_table("graphs/vectors/entities.parquet", filesystem=bucket.filesystem)
    assert saved["embedding"].to_pylist() == tables[0].tolist()


@pytest.mark.parametrize("pattern", ["part-?.tsv", "part-[01].tsv"])
def test_a_glob_may_come_before_the_options(bucket, pattern):
    for number in 0, 1, 22:
        bucket.put(f"parts/part-{number}.tsv", f"a\tr\te{number}\n".encode())
    assert raykg.KGDataset.read(bucket.uri(f"parts/{pattern}")).entity_dict == ["a", "e0", "e1"]


def test_features_are_mapped_from_a_copy(bucket):
    store = raykg.prepare(FIXTURE_WITH_FEATURES, bucket.uri("with-features"), 2)
    store.verify()
    assert_reads_alike(store, FIXTURE_WITH_FEATURES)
