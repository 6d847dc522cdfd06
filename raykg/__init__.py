"""A data loader for knowledge-graph-embedding training, on Ray."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.3.0"

# Names are imported on first use, so that an actor never pays for torch, nor a trainer without actors for Ray.
# Type checkers read them from __init__.pyi.
_EXPORTS = {
    "batches.stage": ["AtMost", "Field", "Stage"],
    "bess.batch_samplers": ["RandomShardedBatchSampler", "RigidShardedBatchSampler", "ShardedBatchSampler"],
    "bess.candidates": ["FilteredNegativeSampler", "TripleBasedShardedNegativeSampler"],
    "bess.negative_samplers": [
        "PlaceholderNegativeSampler",
        "RandomShardedNegativeSampler",
        "ShardedNegativeSampler",
        "TypeBasedShardedNegativeSampler",
        "WeightedShardedNegativeSampler",
        "degree_weights",
    ],
    "collation.collate": ["bert_padding_collate_fn", "padding_collate_fn"],
    "collation.sample_list": ["Sample", "SampleList", "detach_tensor"],
    "evaluation.classification": ["ClassificationResult", "classify"],
    "evaluation.evaluator": ["Evaluator", "evaluate"],
    "evaluation.prediction": ["predict"],
    "evaluation.result": ["EvaluationResult"],
    "evaluation.saving": ["save_embeddings"],
    "graph.dataset": ["KGDataset"],
    "graph.generated": ["generated_graph"],
    "graph.partitioned": ["PartitionedTripleSet"],
    "ids.books": ["RangePartitionBook", "build_partition_book", "get_ids_on_rank", "get_total_ids"],
    "ids.sharding": ["Sharding"],
    "loading.loader": ["Loader"],
    "loading.pool": ["PartitionPool"],
    "local_ray": ["joined_or_local_ray"],
    "padded.answer_lists": ["AnswerLists"],
    "padded.length_sorted": ["LengthSortedBatchSampler", "sorted_batches"],
    "padded.sampler": ["PaddedBatchSampler"],
    "padded.table_samples": ["TableSamples"],
    "padded.tokens": ["tokenize_labels"],
    "padded.triple_text": ["TripleText"],
    "plain.loaders": ["QueryLoader", "TripleLoader"],
    "plain.neighbor_sampler": ["NeighborSampler"],
    "plain.user_stages": ["Lookup", "Map"],
    "store.prepare": ["prepare"],
    "store.store": ["Store", "open_store"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in ("negatives", "train"):
        return importlib.import_module(f"raykg.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'raykg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raykg.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
