"""The example with a host table learns, resumes to the same bytes, and carries one day's model over to the next."""

import re
import sys

import pytest
import train_large


@pytest.fixture
def run(monkeypatch, capsys):
    def run(out, *arguments):
        monkeypatch.setattr(
            sys, "argv", ["train_large", "--dim=16", "--epochs=2", "--out", *map(str, [out, *arguments])]
        )
        train_large.main()
        return capsys.readouterr().out

    return run


def test_an_interrupted_run_ends_as_a_whole_one(run, tmp_path, monkeypatch):
    printed = run(tmp_path / "whole")
    assert re.findall(r"(\d+) relations", printed) == ["10", "12"]
    assert all(float(mrr) > 0.3 for mrr in re.findall(r"^both +(\S+)", printed, re.MULTILINE))  # chance is 0.003

    save, options = train_large.Day.save, ["--save-every=20", "--scratch", tmp_path]

    def save_and_stop_on_day_2(day):
        save(day)
        if day.number == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train_large.Day, "save", save_and_stop_on_day_2)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / "parts", *options)
    assert run(tmp_path / "parts", *options).splitlines()[-3:] == printed.splitlines()[-3:]
    whole, parts = (train_large.HostEmbedding(2658, 32, lr=0) for _ in range(2))
    whole.load(tmp_path / "whole/day-2")
    parts.load(tmp_path / "parts/day-2")
    assert whole.weight.equal(parts.weight)
