import os
import time

import pytest

from raykg.store import tasks

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_task_whose_worker_dies_is_repeated(tmp_path):
    def square(number):
        if number == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number**2

    assert tasks.map_in_tasks(square, range(5)) == [0, 1, 4, 9, 16]
    assert (tmp_path / "died").exists()


def test_a_failure_starts_no_more_tasks_and_waits_for_those_under_way(tmp_path):
    def work(number):
        if number == 0:
            raise ValueError("bad item")
        (tmp_path / f"{number}.started").touch()
        time.sleep(0.2)
        (tmp_path / f"{number}.ended").touch()

    with pytest.raises(ValueError, match=r"\Abad item"):
        list(tasks.as_completed(work, range(1000)))
    assert 0 < len(list(tmp_path.glob("*.started"))) == len(list(tmp_path.glob("*.ended"))) < 999
