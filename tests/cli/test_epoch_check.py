"""The check of `raykg run`, that an epoch holds every triple once."""

import numpy as np
import pytest

import raykg
from helpers import random_triples
from raykg.cli.main import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    # With 10 duplicates, and with a number of entities that leaves padding rows in the shards' tables.
    rows, folder = random_triples(500, 201), tmp_path_factory.mktemp("saved")
    raykg.KGDataset(201, 5, {"train": np.concatenate([rows, rows[:10]])}).save(folder)
    return folder


@pytest.fixture
def fault(saved, capsys, monkeypatch):
    """Runs the command on epochs that have gone through `change`, and returns its error."""

    def fault(*flags, change=lambda epoch: epoch):
        honest = raykg.Loader.__iter__

        def epoch_of(loader):
            return [{name: field.clone() for name, field in batch.items()} for batch in honest(loader)]

        with monkeypatch.context() as patch:
            patch.setattr(raykg.Loader, "__iter__", lambda loader: iter(change(epoch_of(loader))))
            status = main(["run", str(saved), "--actors=0", "--shard-bs=16", "--batches-per-step=2", *flags])
        error = capsys.readouterr().err
        assert status == bool(error)
        return error.partition("every triple once: ")[2].strip() or error

    return fault


def place(mask, number=0):
    return tuple(np.argwhere(mask.numpy())[number])


@pytest.mark.parametrize("layout", ["bess", "global", "ipu"])
@pytest.mark.parametrize("mode", ["ht_shardpair", "h_shard", "t_shard"])
def test_a_true_epoch_passes(fault, mode, layout):
    for more in ([], ["--add-inverse-triples"]):
        assert not fault(f"--partition-mode={mode}", f"--layout={layout}", *more)


def test_lost_and_repeated_steps_are_counted(fault):
    assert fault("--partition-mode=h_shard", change=lambda epoch: epoch[1:]) == "it had 405, not 510"
    assert fault("--partition-mode=h_shard", change=lambda epoch: [*epoch, epoch[0]]) == "it had 615, not 510"


@pytest.mark.parametrize("field", ["head", "relation", "tail"])
@pytest.mark.parametrize("by", [1, -51, 10**6])
def test_one_wrong_id_is_found(fault, field, by):
    def change(epoch):
        epoch[0][field][place(epoch[0]["triple_mask"])] += by
        return epoch

    assert fault("--partition-mode=h_shard", change=change) == "some are not the graph's"


def test_one_triple_in_place_of_another_is_found(fault):
    def change(epoch):
        epoch[0]["triple_mask"][place(epoch[0]["triple_mask"])] = False
        epoch[-1]["triple_mask"][place(~epoch[-1]["triple_mask"], -1)] = True
        return epoch

    assert fault("--partition-mode=h_shard", change=change) == "some are not the graph's"


def test_tails_on_the_wrong_axes_are_found(fault):
    swapped = fault(change=lambda epoch: [{**batch, "tail": batch["tail"].swapaxes(1, 2)} for batch in epoch])
    assert swapped == "some are not the graph's"
