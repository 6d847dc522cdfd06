"""Folders, globs and URIs."""

import lzma
import traceback

import pyarrow as pa
import pytest

from raykg import KGDataset, open_store

ROW = "a\tr\tb\n"


@pytest.fixture
def folder(write):
    return lambda files: write({name: ROW * rows if isinstance(rows, int) else rows for name, rows in files.items()})


@pytest.mark.parametrize(
    ("files", "path", "sizes"),
    [
        ({"test.txt": 1}, "test.txt", {"train": 1}),
        ({"g[1].txt": 1}, "g[1].txt", {"train": 1}),
        ({"train.txt": 3, "valid.txt": 2, "valid_negatives.txt": 9, "train.py": "x"}, "", {"train": 3, "valid": 2}),
        ({"TRAIN.TSV": 3, "Dev.tsv": 0, "test.csv": "a,r,b"}, "", {"train": 3, "valid": 0, "test": 1}),
        ({"train/0.tsv": 1, "train/x/1.tsv": 2, "train/_SUCCESS": 0, "val/0.tsv": 1}, "", {"train": 3, "valid": 1}),
        ({"train.tsv": "head\trelation\ttail\n" + ROW, "test.tsv": 2}, "", {"train": 1, "test": 2}),
        ({"train-0-of-2.tsv": 1, "train-1-of-2.tsv": 2, "validation-0-of-1.tsv": 1}, "", {"train": 3, "valid": 1}),
        ({"train-0.tsv": "b\tr\ta", "train-1.tsv": 2, "test-0.tsv": 1}, "*.tsv", {"train": 3, "test": 1}),
        ({"wn-18_train.txt": 3, "wn-18_dev.txt": 2, "notes.txt": 9}, "", {"train": 3, "valid": 2}),
        ({"wn_train.txt": 3, "wn_test.txt": 1, "fb_train.txt": 9}, "wn*", {"train": 3, "test": 1}),
        ({"train_triples.txt": 3, "test_triples.txt": 1}, "", {"train": 3, "test": 1}),
        ({"train.txt": 3, "old_train.txt": 9, "old_test.txt": 9, "training.txt": 9}, "", {"train": 3}),
        ({"training.tsv": 3, "Testing.tsv": 1}, "*.tsv", {"train": 3, "test": 1}),
        ({"split=train/0.tsv": 3, "split=test/0.tsv": 1}, "", {"train": 3, "test": 1}),
        ({"y=1/split=train/0.tsv": 3, "y=2/split=dev/0.tsv": 1}, "", {"train": 3, "valid": 1}),
        ({"y=1/split=train/0.tsv": 3, "y=2/split=dev/0.tsv": 1}, "**/*.tsv", {"train": 3, "valid": 1}),
        ({"kind=train/0.tsv": 3, "kind=bus/0.tsv": 1}, "", {"train": 4}),
        ({"kind=train/0.tsv": 3, "kind=bus/0.tsv": 1}, "*/*.tsv", {"train": 4}),
        ({"train.txt": 3, "word2id.txt": "x"}, "", {"train": 3}),
        ({"part-0.tsv": 1, "part-1.tsv": 2, "other.tsv": 9}, "part-*.tsv", {"train": 3}),
        ({"a.tsv": 1, "x/y/b.tsv": 2, "x/c.csv": 9}, "**/*.tsv", {"train": 3}),
        ({"train.tsv": 3, "test.tsv": 1, "train.csv": 9}, "*.tsv", {"train": 3, "test": 1}),
        ({"train/0.tsv": 1, "train/1.tsv": 1, "test/0.tsv": 1}, "*/?.tsv", {"train": 2, "test": 1}),
    ],
)
def test_finds_splits(folder, files, path, sizes):
    dataset = KGDataset.read(folder(files) / path)
    assert [(part, len(triples)) for part, triples in dataset.triples.items()] == list(sizes.items())


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"graph.tsv": 1}, "", "no train split. Looked for .*'graph.tsv'"),
        ({"train.tsv": 0, "test.tsv": 1}, "", r"no training triples.*train\.tsv"),
        ({"train.tsv": 1, "train.txt": 1}, "", r"train\.tsv' and .*train\.txt' could both be the train split"),
        ({"train.tsv": 1, "dev.tsv": 1, "valid/0.tsv": 1}, "", "could both be the valid split"),
        ({"wn_train.txt": 1, "fb_test.txt": 1}, "", "'wn_train.txt' and 'fb_test.txt' are named as splits, but not"),
        ({"wn_train.txt": 1, "fb_train.txt": 1}, "", "not alike.*glob"),
        ({"entity2id.txt": "a\t0", "relation2id.txt": "r\t0"}, "entity2id.txt", "has no triples. Pass its folder"),
        ({"train_labels.txt": 1}, "", "no train split"),
        ({"train.txt": 1, "valid.txt": 1, "valid_negatives.txt": 1}, "*.txt", "valid_negatives.*different splits"),
        ({"train.tsv": "tail\trelation\thead\n" + ROW, "test.tsv": 1}, "", r"test\.tsv.*columns=\(2, 1, 0\)"),
        ({"train.tsv": 1, "train-0.tsv": 1}, "", "could both be the train split"),
        ({"train-0.tsv": 1, "train-0.txt": 1}, "", "could both be the train split"),
        ({"train2id.txt": "1\n0 1 0\n"}, "*.txt", "belongs to a folder with format='openke'"),
        ({"train.txt": 1, "entity2id.txt": "1\na\t0\n"}, "", "found no relation2id.txt"),
        ({"train.txt": 1, "entities.dict": "0\tb\n1\ta\n"}, "", "found no relations.dict"),
        ({"train.del": "0\t0\t1\n", "train2id.txt": ""}, "", "format='openke' or format='libkge'"),
        ({"train.tsv": 1, "test.xlsx": "PK"}, "", r"test\.xlsx.*supported format"),
        ({"train.tsv": 1, "test.tar.xz": "x"}, "", r"test\.tar\.xz.*unpack"),
    ],
)
def test_refuses(folder, files, path, message):
    with pytest.raises(ValueError, match=message):
        KGDataset.read(folder(files) / path)


def test_header_true_does_not_eat_a_triple_of_a_file_without_one(folder):
    with pytest.raises(ValueError, match="every file needs the same header"):
        KGDataset.read(folder({"train.tsv": "x\ty\tz\n" + ROW, "test.tsv": 1}), header=True)


def test_an_explicit_format_ignores_files_of_ids(folder):
    path = folder({"train.txt": 1, "entities.dict": "0\tb\n1\ta\n"})
    assert KGDataset.read(path, format="tsv").entity_dict == ["a", "b"]


@pytest.mark.parametrize("path", ["absent.tsv", "*.tsv", "absent/*.tsv"])
def test_missing_path(tmp_path, path):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        KGDataset.read(tmp_path / path)


@pytest.mark.parametrize("suffix", ["", "/", "/*.tsv", "/t*.ts?", "/t[re]*", "/t[!x]*.?sv?use_mmap=false"])
def test_uri(folder, suffix):
    assert list(KGDataset.read(folder({"train.tsv": 1, "test.tsv": 1}).as_uri() + suffix).triples) == ["train", "test"]


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("s4://key:hush", "Unrecognized filesystem.*s4://graphs/g"),
        ("s3://key:hush hush", "Cannot parse URI.*s3://graphs/g"),
        ("s3://key:/hush", "'s3://graphs/g' has a '/'.*%2F"),
    ],
)
@pytest.mark.parametrize("opener", [KGDataset.read, open_store])
def test_a_bad_uri_is_shown_without_its_keys(opener, start, message):
    with pytest.raises(ValueError, match=message) as caught:
        opener(f"{start}@graphs/g?scheme=http&endpoint_override=127.0.0.1:9&region=us-east-1")
    assert "hush" not in "".join(traceback.format_exception(caught.type, caught.value, caught.tb))


def test_files_are_read_in_order_of_name_with_one_vocabulary(folder):
    dataset = KGDataset.read(folder({"train/1.tsv": ROW, "train/0.tsv": "d\ts\ta\n", "test.tsv": "c\tr\ta\n"}))
    assert dataset.entity_dict == ["a", "b", "c", "d"]
    assert dataset.triples["train"].tolist() == [[3, 1, 0], [0, 0, 1]]
    assert dataset.triples["test"].tolist() == [[2, 0, 0]]


def test_a_dict_names_the_splits_of_files_with_other_names(folder):
    path = folder({"wn_train.txt": 3, "held/0.tsv": 1, "held/1.tsv": 1})
    dataset = KGDataset.read({"dev": path / "held", "train": str(path / "*_train.txt")})
    assert [(part, len(triples)) for part, triples in dataset.triples.items()] == [("train", 3), ("valid", 2)]


@pytest.mark.parametrize("names", [["test"], ["train", "Training"], ["train", "dev", "valid"]])
def test_a_dict_has_train_and_each_usual_split_once(folder, names):
    with pytest.raises(ValueError, match="split"):
        KGDataset.read(dict.fromkeys(names, folder({"g.tsv": 1}) / "g.tsv"))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("zst", "zstd"), ("lz4", "lz4"), ("xz", "xz")])
@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[4:], lambda data: data + data[:30]])
def test_a_damaged_compressed_file_is_named(load, suffix, codec, damage):
    text = "".join(f"e{n}\tr\te{n + 1}\n" for n in range(999)).encode()
    data = lzma.compress(text) if codec == "xz" else pa.compress(text, codec, asbytes=True)
    with pytest.raises(ValueError, match=f"g.tsv.{suffix}': could not be read as {codec}"):
        load(f"g.tsv.{suffix}", damage(data))
