"""A data loader for knowledge-graph-embedding training, on Ray."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.2.0"

# Names are imported on first use, so that an actor never pays for torch, nor a trainer without actors for Ray.
# Type checkers read them from __init__.pyi.
_EXPORTS = {
    "local_ray": ["joined_or_local_ray"],
    "graph.books": ["RangePartitionBook", "build_partition_book", "get_ids_on_rank", "get_total_ids"],
    "graph.dataset": ["KGDataset"],
    "graph.generated": ["generated_graph"],
    "graph.partitioned": ["PartitionedTripleSet"],
    "graph.sharding": ["Sharding"],
    "collation.collate": ["bert_padding_collate_fn", "padding_collate_fn"],
    "collation.length_sorted": ["LengthSortedBatchSampler", "sorted_batches"],
    "loading.loader": ["Loader"],
    "loading.query_loader": ["QueryLoader"],
    "loading.triple_loader": ["TripleLoader"],
    "loading.pool": ["PartitionPool"],
    "collation.sample_list": ["Sample", "SampleList", "detach_tensor"],
    "samplers.batch": ["RandomShardedBatchSampler", "RigidShardedBatchSampler", "ShardedBatchSampler"],
    "samplers.candidates": ["TripleBasedShardedNegativeSampler"],
    "samplers.filtered": ["FilteredNegativeSampler"],
    "samplers.negative": [
        "PlaceholderNegativeSampler",
        "RandomShardedNegativeSampler",
        "ShardedNegativeSampler",
        "TypeBasedShardedNegativeSampler",
        "WeightedShardedNegativeSampler",
        "degree_weights",
    ],
    "samplers.padded": ["PaddedBatchSampler"],
    "batches.padded.answer_lists": ["AnswerLists"],
    "batches.padded.table_samples": ["TableSamples"],
    "batches.padded.tokens": ["tokenize_labels"],
    "batches.padded.triple_text": ["TripleText"],
    "evaluation.evaluator": ["Evaluator", "evaluate"],
    "evaluation.prediction": ["predict"],
    "evaluation.result": ["EvaluationResult"],
    "evaluation.saving": ["save_embeddings"],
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
