"""What PopTorch needs of a loader. The options here have the attributes of `poptorch.Options` that raykg reads."""

from types import SimpleNamespace

import pytest
import torch

import raykg
from helpers import assert_same_steps, in_process, one_epoch, partitioned, rank_slices, rigid_sampler
from samples import triple_text

TRIPLES = partitioned()
SAMPLERS = {
    "triples": rigid_sampler(TRIPLES, batches_per_step=6, hrt_freq_weighting=True),
    "padded": raykg.PaddedBatchSampler(triple_text(TRIPLES), 8, 6, seed=0, min_length=12, max_length=12),
}


def options(replicas=4, iterations=3, accumulation=2, group=1, processes=1, process=0):
    return SimpleNamespace(
        replication_factor=replicas,
        device_iterations=iterations,
        input_group_size=group,
        Training=SimpleNamespace(gradient_accumulation=accumulation),
        Distributed=SimpleNamespace(numProcesses=processes, processId=process),
    )


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(("processes", "process"), [(1, 0), (2, 1)])
def test_batches_are_merged_after_the_rank_split_and_never_change_shape(kind, processes, process):
    chosen = options(4 // processes, processes=processes, process=process)
    batches = list(in_process(SAMPLERS[kind], layout="ipu", options=chosen))
    plain = rank_slices(one_epoch(in_process(SAMPLERS[kind])), process, processes)
    assert_same_steps(batches, [{k: a.reshape(24 // processes, *a.shape[2:]) for k, a in s.items()} for s in plain])
    assert len({str([(name, t.shape, t.dtype) for name, t in batch.items()]) for batch in batches}) == 1
    tensors = [tensor for batch in batches for tensor in batch.values()]
    assert all(tensor.is_contiguous() for tensor in tensors)
    assert {tensor.dtype for tensor in tensors} <= {torch.int32, torch.float32, torch.bool}


def test_get_dataloader_reads_the_options_and_leaves_the_axes_apart():
    loader = SAMPLERS["triples"].get_dataloader(options(2, processes=2, process=1))
    assert_same_steps(one_epoch(loader), rank_slices(one_epoch(in_process(SAMPLERS["triples"])), 1, 2))
    loader.terminate()
    with pytest.raises(ValueError, match="closed"):
        next(iter(loader))


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"options": options(replicas=8)}, ValueError, "8 replicas.*4 shards"),
        ({"options": options(iterations=5)}, ValueError, "10 batches.*batches_per_step is 6"),
        ({"options": options(group=2)}, ValueError, "input_group_size is 2"),
        ({"options": {"replication_factor": 4}}, TypeError, "poptorch.Options"),
        ({"options": options(), "world_size": 2}, ValueError, "leave rank and world_size out"),
    ],
)
def test_a_mismatch_names_both_numbers(kind, settings, error, message):
    with pytest.raises(error, match=message):
        in_process(SAMPLERS[kind], layout="ipu", **settings)
