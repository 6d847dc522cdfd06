"""The oracle for the sharded embedding: one plain table, looked up with the global layout's ids."""

import numpy as np
import torch

import raykg
from helpers import in_process, partitioned, rigid_sampler
from raykg.train import ShardedEmbedding

N_ENTITY = 203  # so that some shards have padding
TABLE = torch.from_numpy(np.random.default_rng(0).normal(size=(N_ENTITY, 3)))


def _random(scheme, local, flat):
    return lambda sharding: raykg.RandomShardedNegativeSampler(3, sharding, 1, scheme, local, flat)


def _candidates(sharding):
    tails = np.random.default_rng(1).integers(N_ENTITY, size=(3000, 5))
    return raykg.TripleBasedShardedNegativeSampler(None, tails, sharding, "t", seed=1)


NEGATIVES = {
    "per triple": _random("t", local=False, flat=False),
    "flat": _random("h", local=False, flat=True),
    "flat, both sides": _random("ht", local=False, flat=True),
    "local": _random("ht", local=True, flat=False),
    "local and flat": _random("t", local=True, flat=True),
    "candidates": _candidates,
    "none": lambda sharding: raykg.PlaceholderNegativeSampler("t"),
}


def sampler_with(negatives, n_shard=4, **options):
    triples = partitioned(n_shard=n_shard, n_entity=N_ENTITY)
    return rigid_sampler(triples, NEGATIVES[negatives](triples.sharding), **options)


def _loss(rows):
    """Mixes head, tail and negatives unevenly, so that a gradient sent to the wrong row shows."""
    head, tail, negative = rows
    loss = (head * tail.exp()).sum()
    if negative is not None:
        places = torch.arange(negative.shape[-2], device=negative.device)[:, None]
        loss = loss + ((negative + places).sin() * head[..., : negative.shape[-3], None, :]).sum()
    return loss


def plain_results(sampler, index):
    """The rows of the first step, and the table's gradient."""
    batch, table = next(iter(in_process(sampler, layout="global"))), TABLE.clone().requires_grad_()
    steps = slice(None) if index is None else index
    rows = [table[batch[name][steps].long()] if name in batch else None for name in ("head", "tail", "negative")]
    _loss(rows).backward()
    return _detached(rows), table.grad


def sharded_results(loader, sharding, index, **options):
    """The same for one rank's shards, with the gradient gathered from all ranks."""
    embedding = ShardedEmbedding(sharding, TABLE.shape[1], dtype=TABLE.dtype, **options)
    embedding.load_table(TABLE)
    rows = embedding(next(iter(loader)), index)
    _loss(rows).backward()
    assert embedding.weight.grad.is_sparse == options.get("sparse", True)
    return _detached(rows), embedding.gather_table(embedding.weight.grad.to_dense()).cpu()


def _detached(rows):
    return [None if part is None else part.detach().cpu() for part in rows]


def assert_equal_to_plain(ranks_results, sampler, index):
    expected_rows, expected_gradient = plain_results(sampler, index)
    for rank, (rows, gradient) in enumerate(ranks_results):
        for found, whole in zip(rows, expected_rows):
            share = None if whole is None else whole.chunk(len(ranks_results), 1 if index is None else 0)[rank]
            torch.testing.assert_close(found, share, rtol=0, atol=0)
        torch.testing.assert_close(gradient, expected_gradient, rtol=1e-12, atol=1e-12)
