"""A host table's saves are whole or absent, and tables grow."""

import multiprocessing
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import raykg
from raykg.train import HostEmbedding, ShardedEmbedding, grow_rows


def stepped(table):
    table.lookup(torch.arange(0, table.n_entity, 2)).square().sum().backward()
    table.step()
    return table


def table_of(n_entity=50, dim=4, **options):
    return HostEmbedding(n_entity, dim, **{"lr": 0.1, "std": 1.0, **options})


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "row_adagrad"])
def test_a_save_has_the_rows_the_sums_and_the_state(optimizer, tmp_path):
    saved, loaded = (
        stepped(table_of(optimizer=optimizer)),
        table_of(optimizer=optimizer, seed=1, path=tmp_path / "rows"),
    )
    saved.save(tmp_path / "saved")
    assert loaded.load(tmp_path / "saved") is None
    stepped(saved).save(tmp_path / "saved", {"loss": 0.5, "more": [torch.ones(2), None, ("a", True)]})
    loaded.lookup([0]).sum().backward()  # for rows that are about to be replaced
    state = loaded.load(tmp_path / "saved")
    assert (state["loss"], state["more"][0].tolist(), *state["more"][1:]) == (0.5, [1, 1], None, ("a", True))
    assert os.listdir(tmp_path / "saved") == ["raykg-table.npz"]
    assert np.array_equal(np.load(tmp_path / "saved/raykg-table.npz")["weight"], saved.weight)
    assert stepped(loaded).weight.equal(stepped(saved).weight)


def test_version_1_keeps_loading():
    table = table_of(3, 2)
    assert table.load(Path(__file__).parent / "table-1") == {"day": 1}
    table.lookup([2]).sum().backward()
    table.step()
    torch.testing.assert_close(table.weight, torch.tensor([[0, 1], [2, 3], [3.9 - 0.1 / 2**0.5, 4.9 - 0.1 / 2**0.5]]))


def test_a_shorter_save_needs_grow(tmp_path):
    old, new, fresh = stepped(table_of()), table_of(60, seed=1), table_of(60, seed=1)
    old.save(tmp_path)
    with pytest.raises(ValueError, match="grow=True"):
        new.load(tmp_path)
    new.load(tmp_path, grow=True)
    assert stepped(new).weight.equal(torch.cat([stepped(old).weight, stepped(fresh).weight[50:]]))


@pytest.mark.parametrize(
    ("options", "cause"), [({"n_entity": 49}, "shrink"), ({"dim": 5}, "dim=4"), ({"optimizer": "sgd"}, "row_adagrad")]
)
def test_a_save_of_another_kind_is_refused(options, cause, tmp_path):
    with pytest.raises(FileNotFoundError, match="no save"):
        table_of().load(tmp_path)
    table_of().save(tmp_path)
    with pytest.raises(ValueError, match=cause):
        table_of(**options).load(tmp_path, grow=True)


def test_a_damaged_save_changes_no_row(tmp_path):
    saved = stepped(table_of())
    saved.save(tmp_path, {"step": 3})
    (file,) = tmp_path.iterdir()
    whole, fresh = file.read_bytes(), table_of(seed=1).weight
    flipped = [whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for content in [b"", whole[:100], whole[:-1], *flipped]:
        file.write_bytes(content)
        table = table_of(seed=1)
        try:
            outcome = table.load(tmp_path)  # Some bytes of a zip file mean nothing.
        except ValueError as error:
            outcome = str(error)
        assert table.weight.equal(saved.weight if outcome == {"step": 3} else fresh)
        assert outcome == {"step": 3} or "damaged" in outcome


@pytest.mark.parametrize("state", [{"best": np.float64(1)}, lambda: 0, torch.nn.Linear(1, 1)])
def test_a_state_that_would_not_load_is_refused_and_the_earlier_save_stays(state, tmp_path):
    table_of().save(tmp_path, 1)
    with pytest.raises(TypeError, match="state_dict"):
        table_of().save(tmp_path, state)
    assert table_of().load(tmp_path) == 1


def test_saving_and_loading_make_no_second_copy(tmp_path):
    table = table_of(64_000, 128)
    tracemalloc.start()
    try:
        table.save(tmp_path)
        table.load(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < table.weight.numpy().nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_save_is_whole_wherever_its_process_is_killed(tmp_path):
    def save_until_killed(n_calls):
        def count(frame, event, argument):
            nonlocal n_calls
            n_calls -= event == "c_call"
            if n_calls < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(count)
        new.save(tmp_path, "new")

    old, new, loaded, seen = table_of(seed=1), table_of(seed=2), table_of(), []
    for n_calls in range(0, 3000, 23):
        old.save(tmp_path, "old")  # which also removes what the last child left
        child = multiprocessing.get_context("fork").Process(target=save_until_killed, args=[n_calls])
        child.start()
        child.join()
        seen.append(loaded.load(tmp_path))
        assert loaded.weight.equal({"old": old, "new": new}[seen[-1]].weight)
        if child.exitcode != -signal.SIGKILL:
            break
    assert (child.exitcode, seen[:5], seen[-1]) == (0, ["old"] * 5, "new")
    assert os.listdir(tmp_path) == ["raykg-table.npz"]


@pytest.mark.parametrize(("inverse", "expected"), [(False, [0, 1, 2, 3, -1, -1]), (True, [0, 1, -1, 2, 3, -1])])
def test_grow_rows(inverse, expected):
    new = torch.nn.Parameter(torch.full((6, 2), -1.0))
    grow_rows(torch.nn.Parameter(torch.arange(4.0)[:, None].repeat(1, 2)), new, inverse)
    assert new[:, 1].tolist() == expected
    assert new.is_leaf


@pytest.mark.parametrize(("old", "new"), [((6, 2), (4, 2)), ((4, 1), (6, 2)), ((4,), (6, 4)), ((3,), (6,)), ((), (2,))])
def test_grow_rows_refuses_tables_that_do_not_fit(old, new):
    with pytest.raises(ValueError, match="rows"):
        grow_rows(torch.zeros(old), torch.zeros(new), inverse=True)


@pytest.mark.parametrize("n_entity", [101, 102, 150])
def test_a_sharded_table_grows_and_new_entities_keep_their_rows(n_entity):
    sharding = raykg.Sharding.create(101, 4, seed=0)
    old, new = ShardedEmbedding(sharding, 3), ShardedEmbedding(sharding.extend(n_entity), 3, seed=1)
    fresh = new.gather_table()[101:]
    new.load_state_dict(old.state_dict(), grow=True)
    assert new.gather_table().equal(torch.cat([old.gather_table(), fresh]))
    new.load_table(np.ones((101, 3)), grow=True)
    assert new.gather_table().equal(torch.cat([torch.ones(101, 3), fresh]))
    new.load_state_dict({"weight": old.weight}, grow=True)  # as release 0.2 saved it
    assert new.gather_table()[:101].equal(old.gather_table())


def test_a_sharded_table_grows_only_when_told_and_from_its_own_sharding():
    sharding = raykg.Sharding.create(100, 4, seed=0)
    old, new = ShardedEmbedding(sharding, 3), ShardedEmbedding(sharding.extend(120), 3, seed=1)
    before = new.weight.clone()
    with pytest.raises(ValueError, match="grow=True"):
        new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="grow=True"):
        new.load_table(old.gather_table())
    with pytest.raises(ValueError, match="another sharding"):
        new.load_state_dict(ShardedEmbedding(raykg.Sharding.create(100, 4, seed=1), 3).state_dict(), grow=True)
    with pytest.raises(ValueError, match="another sharding"):
        old.load_state_dict(new.state_dict(), grow=True)
    with pytest.raises(ValueError, match="order of its shards"):
        grow_rows(old.weight, new.weight)
    assert new.weight.equal(before)
