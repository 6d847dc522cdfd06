"""`python -m benchmarks.peers.pyg FILE SCALE` measures PyG's LinkNeighborLoader, and prints the results as JSON.

It runs in an environment of its own, since pyg-lib is built for one version of torch. FILE is an .npz with `triples`,
`time`, `n_entity` and `n_relation`. The results are by order, with "" for no time, and then by number of workers.
"""

from __future__ import annotations

import gc
import itertools
import json
import sys

import numpy as np
import pyg_lib
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader

from benchmarks.harness.scale import Scale
from benchmarks.harness.subgraphs import BATCH_SIZE, FAN_OUTS, Subgraphs

STRATEGIES = {"uniform": "uniform", "latest": "last"}


def link_loader(
    triples: torch.Tensor, time: torch.Tensor, n_entity: int, n_relation: int, order: str, n_worker: int
) -> LinkNeighborLoader:
    """Edges are sorted beforehand, and without a time, ids are int32. Each makes PyG faster than its defaults do."""
    head, relation, tail = (triples.long() if order else triples.int()).T.contiguous()
    edge_index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
    edge_type, edge_time = torch.cat([relation, relation + n_relation]), time.repeat(2)
    places = torch.from_numpy(np.lexsort((edge_time.numpy(), edge_index[1].numpy())))
    data = Data(edge_index=edge_index[:, places], edge_type=edge_type[places], num_nodes=n_entity)
    past = {}
    if order:
        data.edge_time = edge_time[places]
        # PyG also takes edges of the row's own time, so it is asked about the tick before.
        past = {"time_attr": "edge_time", "edge_label_time": time - 1, "temporal_strategy": STRATEGIES[order]}
    return LinkNeighborLoader(
        data,
        FAN_OUTS,
        edge_label_index=torch.stack([head, tail]),
        edge_label=relation,
        is_sorted=True,
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=n_worker,
        persistent_workers=n_worker > 0,
        **past,
    )


def main(path: str, scale: str) -> None:
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise SystemExit("this PyG cannot use its pyg-lib, which is its fastest sampler")
    with np.load(path) as file:
        triples, time = torch.from_numpy(file["triples"]), torch.from_numpy(file["time"])
        graph = triples, time, int(file["n_entity"]), int(file["n_relation"])
    by_order: dict[str, dict[int, Subgraphs]] = {order: {} for order in ("", *STRATEGIES)}
    for order, n_worker in itertools.product(by_order, (0, 2)):
        by_order[order][n_worker] = Subgraphs.measure(link_loader(*graph, order, n_worker), Scale(float(scale)))
        gc.collect()  # which ends that loader's workers before the next is measured
    versions = f"PyG {torch_geometric.__version__}, pyg-lib {pyg_lib.__version__}, torch {torch.__version__}"
    print(json.dumps({"versions": versions, "by_order": by_order}))


if __name__ == "__main__":
    main(*sys.argv[1:])
