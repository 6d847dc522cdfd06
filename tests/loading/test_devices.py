"""Steps on a device. The CUDA tests skip where there is no GPU; those in this process need no Ray."""

import numpy as np
import pytest
import torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rigid_sampler, uniform_negatives
from samples import triple_text

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]

TRIPLES = partitioned()
SAMPLERS = {
    "triples": rigid_sampler(TRIPLES),
    "padded": raykg.PaddedBatchSampler(triple_text(TRIPLES), 8, 2, seed=0, read_ahead=4),
}


def on_cpu(batches):
    return [{name: tensor.cpu().numpy() for name, tensor in batch.items()} for batch in batches]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_copying_ahead_changes_no_position_shape_or_count(kind, device):
    def story(loader):
        for last in (3, len(loader), 0):
            for batch in loader:
                stats = loader.stats()
                yield batch.position, [t.shape for t in batch.values()], stats["steps"], stats["bytes"]
                yield loader.state_dict()
                if batch.position[1] == last:
                    break

    loader = in_process(SAMPLERS[kind], device=device)
    assert list(story(loader)) == list(story(in_process(SAMPLERS[kind])))
    assert {tensor.device.type for tensor in next(iter(loader.for_rank(1, 2))).values()} == {device}


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_in_the_next_step_waits_for_that_step(device):
    class Failing(raykg.RigidShardedBatchSampler):
        def sample_triples(self, idx):
            if idx.step == 2:
                raise KeyError("step 2")
            return super().sample_triples(idx)

    batches = iter(in_process(Failing(TRIPLES, uniform_negatives(TRIPLES), 16, 2, seed=0), device=device))
    assert [next(batches).position for _ in range(2)] == [(0, 0), (0, 1)]
    with pytest.raises(KeyError, match="step 2"):
        next(batches)


def test_a_missing_device_is_refused_at_construction():
    with pytest.raises(ValueError, match="CUDA devices"):
        in_process(SAMPLERS["triples"], device=f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(ValueError, match="such as 'cuda:0'"):
        in_process(SAMPLERS["triples"], device="gpu")


@needs_gpu
@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("buffer_size", [1, 2, 16])
def test_cuda_batches_equal_the_cpus_behind_a_busy_trainer(kind, buffer_size):
    load, seen = torch.ones(2048, 2048, device="cuda"), []
    with in_process(SAMPLERS[kind], device="cuda", buffer_size=buffer_size) as loader:
        for batch in loader:
            load @ load
            seen.append({name: tensor.clone() for name, tensor in batch.items()})
    assert_same_steps(on_cpu(seen), one_epoch(in_process(SAMPLERS[kind])))


@needs_gpu
def test_a_trainers_own_asynchronous_copy_is_safe():
    batches = [batch.to("cuda", non_blocking=True) for batch in in_process(SAMPLERS["triples"], buffer_size=2)]
    assert not next(iter(in_process(SAMPLERS["triples"]))).head.is_pinned()
    assert_same_steps(on_cpu(batches), one_epoch(in_process(SAMPLERS["triples"])))


@needs_gpu
def test_the_ring_is_page_locked_only_while_it_is_in_use():
    from raykg.loading.devices import _CudaCopier
    from raykg_actors.ring import Ring

    ring = Ring(2, 1 << 20, shared=True)
    slot = torch.from_numpy(ring.slot(1).view(np.int32))
    with _CudaCopier(torch.device("cuda")).locked(ring.all_slots()):
        assert slot.is_pinned()
    assert not slot.is_pinned()


@needs_gpu
@pytest.mark.ray
def test_cuda_batches_from_actors(request):
    pytest.importorskip("ray")
    request.getfixturevalue("cluster")
    with raykg.Loader(SAMPLERS["triples"], num_actors=2, device="cuda") as loader:
        assert_same_steps(on_cpu(loader), one_epoch(in_process(SAMPLERS["triples"])))


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_copied_during_evaluation_can_be_trained_on(device):
    loader = in_process(SAMPLERS["triples"], device=device)
    with torch.inference_mode():
        list(loader)
    assert not next(iter(loader)).head.is_inference()
