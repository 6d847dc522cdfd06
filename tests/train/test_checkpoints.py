import pytest

from helpers import assert_same_steps, in_process, one_epoch, partitioned, rigid_sampler
from raykg.train import restore_position, save_position


def new_loader(seed=2):
    return in_process(rigid_sampler(partitioned(), shard_bs=128, seed=seed))


def test_named_positions_come_back_from_one_directory(tmp_path):
    whole, loader = one_epoch(new_loader()), new_loader()
    for name, _ in zip(["one", "two"], loader):
        save_position(loader, tmp_path, name)
    for n_taken, name in enumerate(["one", "two"], 1):
        resumed = new_loader()
        restore_position(resumed, str(tmp_path), name)
        assert_same_steps(one_epoch(resumed), whole[n_taken:])


def test_no_checkpoint_leaves_the_position():
    loader = new_loader()
    loader.set_epoch(4)
    restore_position(loader, None)
    assert next(iter(loader)).position == (4, 0)


def test_a_position_of_other_settings_is_refused(tmp_path):
    save_position(new_loader(seed=2), tmp_path)
    with pytest.raises(ValueError, match="seed was 2 and is 3"):
        restore_position(new_loader(seed=3), tmp_path)


def test_bad_arguments_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no raykg-loader\.json; call save_position"):
        restore_position(new_loader(), tmp_path)
    with pytest.raises(TypeError, match="Checkpoint or a directory, not dict"):
        restore_position(new_loader(), new_loader().state_dict())
    with pytest.raises(ValueError, match="part of a file name"):
        save_position(new_loader(), tmp_path, "train/edges")
    with pytest.raises(TypeError, match="loader must be a Loader"):
        save_position(tmp_path, new_loader())
