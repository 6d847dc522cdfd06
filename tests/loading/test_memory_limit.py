"""By default, a ring takes a share of its container's memory."""

import pytest

import raykg
from helpers import partitioned, rigid_sampler, uniform_negatives
from raykg.loading import handle
from raykg.loading.handle import memory_limit

V1 = "5:cpu,cpuacct:/pod/app\n4:memory:/pod/app\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "1000"}, 1000),
        ("0::/\n", {"memory.max": "max"}, None),
        ("0::/pod/app\n", {"pod/memory.max": "700", "pod/app/memory.max": "max", "other/memory.max": "1"}, 700),
        (V1, {"memory/memory.limit_in_bytes": "900"}, 900),
        (V1, {"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/pod/app/memory.limit_in_bytes": "80"}, 80),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_lowest_from_the_process_up(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in {**files, **({"proc/self/cgroup": groups} if groups else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == expected


def test_the_default_ring_follows_the_limit_and_a_given_size_does_not(monkeypatch):
    triples = partitioned()
    sampler = rigid_sampler(triples, uniform_negatives(triples, 256))  # half a MiB a step

    def ring_bytes(limit, **options):
        monkeypatch.setattr(handle, "memory_limit", lambda: limit)
        with raykg.Loader(sampler, num_actors=0, **options) as loader:
            next(iter(loader))
            return loader.stats()["ring_bytes"]

    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert 1 << 20 < ring_bytes(16 << 20) <= 2 << 20 < ring_bytes(None) == ring_bytes(16 << 20, buffer_bytes=1 << 30)
    assert 0 < ring_bytes(1 << 20) < 1 << 20  # one step is always served
    assert ring_bytes(16 << 20, rank=0, world_size=2) <= 1 << 20
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert ring_bytes(16 << 20, rank=0, world_size=2) > 1 << 20
