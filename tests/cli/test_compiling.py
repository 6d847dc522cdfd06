"""The line that says that kernels are being compiled."""

import numba
import pytest

import raykg
from raykg.cli.compiling import CompilingNotice


def test_it_is_said_once_and_only_if_something_is_compiled(capsys):
    first, second = numba.njit(lambda: 1), numba.njit(lambda: 2)
    for n_lines in (1, 0):
        with CompilingNotice():
            assert first() + second() == 3
        assert capsys.readouterr().out.count("compiling") == n_lines


@pytest.mark.usefixtures("cluster")
def test_it_is_said_if_an_actor_compiles(capsys):
    import ray

    with raykg.PartitionPool(raykg.generated_graph(), 1) as pool:
        for work, n_lines in (lambda _: 1, 0), (lambda _: numba.njit(lambda: 1)(), 1):
            with CompilingNotice() as notice:
                notice.watch(pool.actors)
                assert ray.get(pool.actors[0].__ray_call__.remote(work)) == 1
            assert capsys.readouterr().out.count("compiling") == n_lines
