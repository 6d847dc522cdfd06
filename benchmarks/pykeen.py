"""256 negatives a triple, with and without filtering, beside PyKEEN."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import torch

import raykg
from benchmarks.harness.graphs import N_SHARD, Size, partition, skewed_graph
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, millions, speedup
from benchmarks.harness.timing import torch_step_rate, triple_rate
from benchmarks.harness.workloads import Workload
from benchmarks.peers.pykeen import BatchedSLCWAInstances

SIZE = Size(n_entity=310_000, n_relation=535, n_triple=2_000_000)
N_NEGATIVE = 256
WORKLOAD = Workload(shard_bs=512, batches_per_step=8, n_negative=N_NEGATIVE // N_SHARD, scheme="ht")
TARGETS = {False: 15, True: 50}  # by whether the negatives are filtered
_BATCH_SIZES = (256, N_SHARD * WORKLOAD.shard_bs)  # PyKEEN's default, which stays in the cache, and raykg's


def run(scale: Scale) -> Iterator[Table]:
    dataset = skewed_graph(SIZE.at(scale))
    theirs = {
        filtered: max(_pykeen_rate(dataset, filtered, batch_size, scale) for batch_size in _BATCH_SIZES)
        for filtered in TARGETS
    }
    return _tables(dataset, theirs, scale)


def _pykeen_rate(dataset: raykg.KGDataset, filtered: bool, batch_size: int, scale: Scale) -> float:
    batches = BatchedSLCWAInstances(
        torch.tensor(dataset.triples["train"], dtype=torch.int64),
        batch_size,
        num_entities=dataset.n_entity,
        num_relations=dataset.n_relation_type,
        negative_sampler="basic",
        negative_sampler_kwargs={"num_negs_per_pos": N_NEGATIVE, "filterer": "bloom" if filtered else None},
    )
    return batch_size * torch_step_rate(batches, "negatives", scale, batch_size=None)


def _tables(dataset: raykg.KGDataset, theirs: Mapping[bool, float], scale: Scale) -> Iterator[Table]:
    rows, triples, plain = [], partition(dataset), {"batch_size": max(_BATCH_SIZES), "negatives": N_NEGATIVE}
    with raykg.PartitionPool(dataset) as pool:
        for filtered, target in TARGETS.items():
            sampler = WORKLOAD._replace(filtered=filtered).sampler(triples)
            loaders = {
                "plain, int64": partial(raykg.TripleLoader, dataset, filter="train" if filtered else None, **plain),
                "bess": partial(raykg.Loader, sampler),
                "global": partial(raykg.Loader, sampler, layout="global"),
            }
            for layout, make_loader in loaders.items():
                with make_loader(pool=pool) as loader:
                    ours = triple_rate(loader, scale)
                rows.append(
                    {
                        "Filter": "Bloom in PyKEEN, exact in raykg" if filtered else "none",
                        "raykg's layout": layout,
                        "PyKEEN": millions(theirs[filtered]),
                        "raykg": millions(ours),
                        **speedup(ours / theirs[filtered], target),
                    }
                )
    yield Table(f"Millions of triples a second with {N_NEGATIVE} negatives each, from {len(triples):,} triples", rows)
