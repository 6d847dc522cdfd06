"""OGB's wikikg2, biokg and WikiKG90Mv2, in miniature."""

import io
import pickle

import numpy as np
import pytest

from raykg import KGDataset
from raykg.readers.inputs import open_input
from readers.graphs import gzipped, npy, torch_file


def split(triples, **more):
    head, relation, tail = np.array(triples).T
    more = {key: np.array(value) if key.endswith("_neg") else value for key, value in more.items()}
    return {"head": head, "relation": relation, "tail": tail, **more}


def wikikg2(train=None, **options):
    train = split([[0, 1, 2], [2, 0, 1]]) if train is None else train
    valid = split([[1, 1, 0]], head_neg=[[3, 2]], tail_neg=[[1, 3]])
    return {
        "split/time/train.pt": torch_file(train, **options),
        "split/time/valid.pt": torch_file(valid, **options),
        "raw/num-node-list.csv.gz": gzipped("4\n"),
        "mapping/nodeidx2entityid.csv.gz": gzipped("node idx,entity id\n1,Q5\n0,Q9\n2,NA\n3,007\n"),
        "mapping/reltype2relid.csv.gz": gzipped("reltype,rel id\n0,P31\n1,P17\n"),
    }


def biokg(names=list, **changes):
    types = {"head_type": names(["drug", "disease"]), "tail_type": names(["disease", "drug"])}
    test = {**types, "head_neg": [[0, 2], [1, 0]], "tail_neg": [[1, 1], [2, 1]], **changes}
    return {
        "split/random/train.pt": torch_file(split([[2, 0, 1], [0, 0, 0]], **types)),
        "split/random/test.pt": torch_file(split([[1, 0, 0], [1, 0, 2]], **test)),
        "raw/num-node-dict.csv.gz": gzipped("drug,disease\n3,2\n"),
        "mapping/drug_entidx2name.csv.gz": gzipped("ent idx,ent name\n0,C1\n1,C2\n2,C3\n"),
        "mapping/disease_entidx2name.csv.gz": gzipped("ent idx,ent name\n0,C1\n1,C9\n"),
        "mapping/relidx2relname.csv.gz": gzipped("rel idx,rel name\n0,drug-disease\n"),
    }


def wikikg90m():
    return {
        "meta.pt": torch_file({"num_entities": np.int64(9), "num_relations": 4}),
        "processed/train_hrt.npy": npy([[0, 1, 2], [3, 0, 1]]),
        "processed/val_hr.npy": npy([[4, 2]]),
        "processed/val_t.npy": npy([5]),
        "processed/test-dev_hr.npy": npy([[4, 2]]),
    }


def lists(arrays):
    return {part: array.tolist() for part, array in arrays.items()}


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_wikikg2(write, options):
    dataset = KGDataset.read(write(wikikg2(**options)))
    assert lists(dataset.triples) == {"train": [[0, 1, 2], [2, 0, 1]], "valid": [[1, 1, 0]]}
    assert (lists(dataset.neg_heads), lists(dataset.neg_tails)) == ({"valid": [[3, 2]]}, {"valid": [[1, 3]]})
    assert (dataset.entity_dict, dataset.relation_dict) == (["Q9", "Q5", "NA", "007"], ["P31", "P17"])


@pytest.mark.parametrize("names", [list, np.array, lambda names: np.array(names, object), lambda n: list(np.array(n))])
def test_biokg_ids_and_candidates_become_global(write, names):
    dataset = KGDataset.read(write(biokg(names)))
    assert dataset.type_offsets == {"disease": 0, "drug": 2}
    assert dataset.entity_dict == ["disease:C1", "disease:C9", "drug:C1", "drug:C2", "drug:C3"]
    assert lists(dataset.triples) == {"train": [[4, 0, 1], [0, 0, 2]], "test": [[3, 0, 0], [1, 0, 4]]}
    assert lists(dataset.neg_heads) == {"test": [[2, 4], [1, 0]]}
    assert lists(dataset.neg_tails) == {"test": [[1, 1], [4, 3]]}


def npz(**arrays):
    sink = io.BytesIO()
    np.savez_compressed(sink, **arrays)
    return sink.getvalue()


def test_all_splits_in_one_file(write):
    splits = {"train": split([[0, 1, 2]]), "valid": split([[1, 0, 0]], tail_neg=[[4, 3]]), "test": split([[2, 0, 0]])}
    files = {"split/time/split_dict.pt": torch_file(splits), "raw/data.npz": npz(num_nodes_list=[7], edge_index=[[0]])}
    dataset = KGDataset.read(write(files))
    assert lists(dataset.triples) == {"train": [[0, 1, 2]], "valid": [[1, 0, 0]], "test": [[2, 0, 0]]}
    assert (dataset.n_entity, dataset.neg_heads, lists(dataset.neg_tails)) == (7, None, {"valid": [[4, 3]]})


def test_all_splits_in_one_file_with_types(write):
    train = split([[2, 0, 1]], head_type=np.array(["drug"]), tail_type=np.array(["disease"]))
    files = {
        "split/s/split_dict.pt": torch_file({"train": train}),
        "raw/num_nodes_dict.npz": npz(drug=[3], disease=[2]),
    }
    assert lists(KGDataset.read(write(files)).triples) == {"train": [[4, 0, 1]]}


def test_what_comes_with_the_ids_pickles(write):
    ids = pickle.loads(pickle.dumps(open_input(write(biokg())))).ids
    assert (ids.n_entity, len(ids.entity_labels()), ids.neg_tails["test"]().dtype) == (5, 5, np.int32)


def test_arrays_in_any_byte_order_and_layout(write):
    files = biokg(head_neg=np.asfortranarray([[0, 2], [1, 0]], ">i2"))
    assert lists(KGDataset.read(write(files)).neg_heads) == {"test": [[2, 4], [1, 0]]}


def test_dropping_duplicates_keeps_candidates_with_their_triples(write):
    valid = split([[1, 1, 0], [1, 1, 0], [0, 0, 0]], head_neg=[[1], [2], [3]], tail_neg=[[0], [1], [2]])
    dataset = KGDataset.read(write({**wikikg2(), "split/time/valid.pt": torch_file(valid)}), drop_duplicates=True)
    assert (lists(dataset.neg_heads), lists(dataset.neg_tails)) == ({"valid": [[1], [3]]}, {"valid": [[0], [2]]})


def test_a_pickle_cannot_run_code(write, tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(ValueError, match=r"train\.pt'.*open is not allowed"):
        KGDataset.read(write(wikikg2({"head": Toucher()})))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(("path", "parts"), [("", 2), ("processed", 2), ("processed/train_hrt.npy", 1)])
def test_wikikg90m(write, path, parts):
    dataset = KGDataset.read(write(wikikg90m()) / path)
    assert list(lists(dataset.triples).items()) == [("train", [[0, 1, 2], [3, 0, 1]]), ("valid", [[4, 2, 5]])][:parts]
    assert (dataset.n_entity, dataset.n_relation_type) == (9, 4)


REFUSED = {
    r"train\.pt', row 2: the tail is 4, but ids run from 0 to 3": lambda: wikikg2(split([[0, 0, 0], [0, 0, 4]])),
    r"train\.pt', row 1: the head is 4294967296": lambda: wikikg2(split([[2**32, 0, 0]])),
    r"train\.pt'.*must be an integer id, not float64": lambda: wikikg2(split([[0.5, 0, 0]])),
    r"train\.pt'.*array named 'head'": lambda: wikikg2({"edge": np.zeros((1, 2), int)}),
    r"train\.pt'.*numbers of rows differ": lambda: wikikg2({**split([[0, 0, 0]]), "tail": np.arange(2)}),
    r"train\.pt'.*num-node-dict": lambda: wikikg2(split([[0, 0, 0]], head_type=["x"], tail_type=["x"])),
    r"train\.pt': could not be read": lambda: {"split/time/train.pt": wikikg2()["split/time/train.pt"][:200]},
    r"expected one split/\*/train\.pt": lambda: {**wikikg2(), "split/other/train.pt": b""},
    r"entityid\.csv\.gz': found 4 labels for 5": lambda: {**wikikg2(), "raw/num-node-list.csv.gz": gzipped("5")},
    r"test\.pt', row 2: the head_neg is 2, but ids run from 0 to 1": lambda: biokg(head_neg=[[2], [2]]),
    r"test\.pt', row 2: the type 'gene'": lambda: biokg(head_type=["drug", "gene"]),
    r"val_t\.npy', row 1: the tail is 9": lambda: {**wikikg90m(), "processed/val_t.npy": npy([9])},
    r"val_t\.npy': found 2 tails for the 1": lambda: {**wikikg90m(), "processed/val_t.npy": npy([1, 2])},
    r"train_hrt\.npy': expected 3 columns": lambda: {"processed/train_hrt.npy": npy([[0, 1]])},
    r"train_hrt\.npy': expected \d+ bytes": lambda: {"processed/train_hrt.npy": npy([[0, 1, 2]])[:-1]},
    r"train_hrt\.npy': expected rows of integer ids": lambda: {"processed/train_hrt.npy": npy([[0, 1, None]])},
    r"train_hrt\.npy': .*magic": lambda: {"processed/train_hrt.npy": "version https://git-lfs"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(write, message):
    with pytest.raises(ValueError, match=message):
        KGDataset.read(write(REFUSED[message]()))
