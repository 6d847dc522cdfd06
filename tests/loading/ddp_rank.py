"""One rank of a DistributedDataParallel run that resumes from a checkpoint, if there is one, and leaves another."""

import itertools
import json
import sys
from pathlib import Path

import torch

from whole_graphs import loader, skewed_graph


class Model(torch.nn.Embedding):
    def forward(self, batch):
        self.position = batch.position
        return (self.weight[batch.negative].sum(1) - self.weight[batch.tail]).square().mean()


def main(folder, n_rounds, rank, world_size):
    served = loader(skewed_graph(), batch_size=64, negatives=2, return_triple_idx=True)  # before there is a group
    meeting = f"file://{folder}/group-{world_size}"
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=world_size)
    model, checkpoint = Model(60, 2), folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        served.load_state_dict(saved["loader"])
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    batches, rows = [], []
    for batch in itertools.islice(served, n_rounds):
        optimizer.zero_grad()
        parallel(batch).backward()
        optimizer.step()
        batches.append(model.position[1])
        rows += batch.triple_idx.tolist()
    if rank == 0:
        torch.save({"model": model.state_dict(), "loader": served.state_dict()}, checkpoint)
    (folder / f"{rank}.json").write_text(
        json.dumps({"batches": batches, "rows": rows, "weights": model.weight.tolist()})
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
