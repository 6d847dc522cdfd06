"""Padded batches of sequences, beside a torch DataLoader with `pad_sequence`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

import raykg
from benchmarks.harness.graphs import N_SHARD
from benchmarks.harness.scale import Scale
from benchmarks.harness.tables import Table, at_most, figure, speedup
from benchmarks.harness.timing import Batch, endless, step_rate, torch_step_rate, touched
from raykg.kernels.kernel import Array

N_SEQUENCE, BATCH_SIZE, BATCHES_PER_STEP = 400_000, 256, 4
FIELDS = ("tokens", "types", "labels")
READ_AHEADS = (1, 32)
SPEED_TARGET, PADDING_TARGET = 5, 27
# The short window that ends an epoch is padded most, so the share depends on how many full ones come before it.
PADDING_SIZES = (N_SEQUENCE, 1_000_000)


def run(scale: Scale) -> Iterator[Table]:
    lengths = _lengths(scale.of(N_SEQUENCE))
    values = {field: np.random.default_rng(0).integers(30_000, size=lengths.sum()) for field in FIELDS}
    return _tables(_source(values, lengths), len(lengths), _torch_rates(values, lengths, scale), scale)


def _lengths(n_sequence: int) -> Array:
    return np.random.default_rng(0).lognormal(3.5, 0.7, n_sequence).round().clip(1, 512).astype(np.int64)


def _source(values: Mapping[str, Array], lengths: Array) -> raykg.TableSamples:
    offsets = np.append(0, lengths.cumsum())
    columns = {field: pa.LargeListArray.from_arrays(offsets, flat) for field, flat in values.items()}
    return raykg.TableSamples(pa.table(columns), N_SHARD)


def _sampler(source: raykg.TableSamples, read_ahead: int) -> raykg.PaddedBatchSampler:
    return raykg.PaddedBatchSampler(source, BATCH_SIZE, BATCHES_PER_STEP, seed=0, read_ahead=read_ahead)


def _torch_rates(values: Mapping[str, Array], lengths: Array, scale: Scale) -> dict[int, float]:
    """Sequences a second by `read_ahead`, from samples that are tensors already."""
    samples = list(zip(*(torch.split(torch.from_numpy(flat), lengths.tolist()) for flat in values.values())))
    rates = {}
    for read_ahead in READ_AHEADS:
        order = raykg.LengthSortedBatchSampler(lengths, BATCH_SIZE, read_ahead, seed=0)
        rate = torch_step_rate(samples, FIELDS[0], scale, batch_sampler=order, collate_fn=_collate)
        rates[read_ahead] = rate * len(samples) / len(order)
    return rates


def _collate(samples: Sequence[tuple[torch.Tensor, ...]]) -> Batch:
    """It makes no masks, though raykg makes one for each field."""
    return {field: pad_sequence(list(column), batch_first=True) for field, column in zip(FIELDS, zip(*samples))}


def _tables(source: raykg.TableSamples, n_sequence: int, theirs: Mapping[int, float], scale: Scale) -> Iterator[Table]:
    rows = []
    with raykg.PartitionPool(source) as pool:
        for read_ahead in READ_AHEADS:
            with raykg.Loader(_sampler(source, read_ahead), pool=pool) as loader:
                ours = step_rate(touched(endless(loader), FIELDS[0]), scale) * n_sequence / len(loader)
            rows.append(
                {
                    "`read_ahead`": str(read_ahead),
                    "DataLoader": figure(theirs[read_ahead] / 1e3),
                    "raykg": figure(ours / 1e3),
                    **speedup(ours / theirs[read_ahead], SPEED_TARGET),
                }
            )
    yield Table(f"Thousands of sequences a second, from {n_sequence:,} in batches of {BATCH_SIZE}", rows)
    yield Table("Padding, in % of an epoch's cells", [_padding_cells(scale.of(size)) for size in PADDING_SIZES])


def _padding_cells(n_sequence: int) -> dict[str, str]:
    lengths = _lengths(n_sequence)
    source, percent = _source({"tokens": np.zeros(lengths.sum(), np.int8)}, lengths), {}
    for read_ahead in READ_AHEADS:
        with raykg.Loader(_sampler(source, read_ahead), num_actors=0) as loader:
            deque(loader, maxlen=0)
            percent[read_ahead] = 100 * loader.stats()["padding_share"]
    return {
        "Sequences": f"{n_sequence:,}",
        **{f"`read_ahead={read_ahead}`": figure(share) for read_ahead, share in percent.items()},
        "Target": at_most(PADDING_TARGET, percent[max(READ_AHEADS)]),
    }
