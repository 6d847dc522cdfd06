"""`python -m benchmarks.peers.pyg FILE SCALE` measures PyG's LinkNeighborLoader, and prints the results as JSON.

It runs in an environment of its own, since pyg-lib is built for one version of torch. FILE is an .npz with `triples`,
`n_entity` and `n_relation`.
"""

from __future__ import annotations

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


def link_loader(triples: torch.Tensor, n_entity: int, n_relation: int, n_worker: int) -> LinkNeighborLoader:
    """Ids are int32, and edges are sorted by destination beforehand. Each makes PyG faster than its defaults do."""
    head, relation, tail = triples.T.contiguous()
    edge_index = torch.stack([torch.cat([head, tail]), torch.cat([tail, head])])
    edge_type, order = torch.cat([relation, relation + n_relation]), edge_index[1].argsort()
    return LinkNeighborLoader(
        Data(edge_index=edge_index[:, order], edge_type=edge_type[order], num_nodes=n_entity),
        FAN_OUTS,
        edge_label_index=torch.stack([head, tail]),
        edge_label=relation,
        is_sorted=True,
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=n_worker,
        persistent_workers=n_worker > 0,
    )


def main(path: str, scale: str) -> None:
    if not torch_geometric.typing.WITH_PYG_LIB:
        raise SystemExit("this PyG cannot use its pyg-lib, which is its fastest sampler")
    with np.load(path) as file:
        graph = torch.from_numpy(file["triples"]).int(), int(file["n_entity"]), int(file["n_relation"])
    by_workers = {n: Subgraphs.measure(link_loader(*graph, n), Scale(float(scale))) for n in (0, 2)}
    versions = f"PyG {torch_geometric.__version__}, pyg-lib {pyg_lib.__version__}, torch {torch.__version__}"
    print(json.dumps({"versions": versions, "by_workers": by_workers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
