"""Which processes count as having inherited Ray."""

import subprocess
import sys

import pytest

from forking import in_forked_child
from raykg_actors.forks import ray_is_usable, ray_was_inherited


def answers():
    return ray_was_inherited(), ray_is_usable()


def test_children_and_grandchildren_of_a_driver_have_inherited_ray(cluster):
    assert in_forked_child(answers) == in_forked_child(lambda: in_forked_child(answers)) == (True, False)
    assert answers() == (False, True)


def test_a_child_of_a_worker_can_tell_although_it_imports_raykg_after_the_fork(cluster):
    import ray

    def import_afresh():
        sys.modules.pop("raykg_actors.forks", None)
        from raykg_actors.forks import ray_is_usable, ray_was_inherited

        return ray_was_inherited(), ray_is_usable()

    task = ray.remote(lambda: (in_forked_child(import_afresh), import_afresh()))
    assert ray.get(task.remote()) == ((True, False), (False, True))


@pytest.mark.ray
@pytest.mark.slow
def test_a_child_forked_before_there_was_a_ray_may_start_its_own():
    program = """
import ray
from forking import in_forked_child
from raykg_actors.forks import ray_is_usable, ray_was_inherited

def start():
    before = ray_was_inherited(), ray_is_usable()
    with ray.init("local", num_cpus=0, include_dashboard=False, object_store_memory=80 << 20):
        return before, (ray_was_inherited(), ray_is_usable())

assert in_forked_child(start, 200) == ((False, False), (False, True))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
