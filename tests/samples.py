"""Sources of variable-length samples, and their batches taken apart again."""

import numpy as np
import pyarrow as pa

import raykg

BERT_IDS = {"cls_id": 101, "sep_id": 102, "pad_id": 0, "mask_id": 103}


def token_lists(n, first_id=1000, longest=6, seed=0):
    """Every token is different, so a token says whose it is."""
    lengths = np.random.default_rng(seed).integers(1, longest + 1, n)
    return [ids.tolist() for ids in np.split(first_id + np.arange(lengths.sum()), lengths.cumsum()[:-1])]


def triple_text(triples, **options):
    tokens = token_lists(triples.sharding.n_entity), token_lists(10, 500, 3)
    return raykg.TripleText(triples, *tokens, **{**BERT_IDS, **options})


def random_table(n_row=900, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.geometric(0.15, n_row) - 1
    return pa.table(
        {
            "id": np.arange(n_row),
            "score": rng.random(n_row, np.float32),
            "tokens": pa.array([rng.integers(1, 99, n) for n in lengths], pa.list_(pa.int64())),
            "flags": pa.array([rng.random(n) < 0.5 for n in lengths], pa.large_list(pa.bool_())),
            "trace": pa.array([rng.random(n, np.float32) for n in rng.integers(9, size=n_row)], pa.list_(pa.float32())),
        }
    )


def real_samples(steps):
    """A dict for each sample of some steps, with its padded rows as lists, and the shard that served it."""
    return [
        {"shard": place[1], **{name: array[place].tolist() for name, array in step.items()}}
        for step in steps
        for place in map(tuple, np.argwhere(step["sample_mask"]).tolist())
    ]


def unpadded(sample, field, mask=None):
    return [value for value, is_real in zip(sample[field], sample[mask or f"{field}_mask"]) if is_real]
