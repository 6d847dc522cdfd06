"""Padded batches of sequences, beside a torch DataLoader with `pad_sequence`."""

from __future__ import annotations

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
from raykg.sampling.kernel import Array

N_SEQUENCE, BATCH_SIZE, BATCHES_PER_STEP = 400_000, 256, 4
FIELDS = ("tokens", "types", "labels")
SPEED_TARGET = 5
PADDING_TARGETS = {1: None, 32: 27}  # in percent, by read_ahead


def run(scale: Scale) -> Iterator[Table]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.5, 0.7, scale.of(N_SEQUENCE)).round().clip(1, 512).astype(np.int64)
    values = {field: rng.integers(30_000, size=lengths.sum()) for field in FIELDS}
    offsets = np.append(0, lengths.cumsum())
    table = pa.table({field: pa.LargeListArray.from_arrays(offsets, flat) for field, flat in values.items()})
    return _tables(table, _torch_rates(values, lengths, scale), scale)


def _torch_rates(values: Mapping[str, Array], lengths: Array, scale: Scale) -> dict[int, float]:
    """Sequences a second by `read_ahead`, from samples that are tensors already."""
    samples = list(zip(*(torch.from_numpy(flat).split(lengths.tolist()) for flat in values.values())))
    rates = {}
    for read_ahead in PADDING_TARGETS:
        order = raykg.LengthSortedBatchSampler(lengths, BATCH_SIZE, read_ahead, seed=0)
        rate = torch_step_rate(samples, FIELDS[0], scale, batch_sampler=order, collate_fn=_collate)
        rates[read_ahead] = rate * len(samples) / len(order)
    return rates


def _collate(samples: Sequence[tuple[torch.Tensor, ...]]) -> Batch:
    """It makes no masks, though raykg makes one for each field."""
    return {field: pad_sequence(list(column), batch_first=True) for field, column in zip(FIELDS, zip(*samples))}


def _tables(table: pa.Table, theirs: Mapping[int, float], scale: Scale) -> Iterator[Table]:
    source, rows = raykg.TableSamples(table, N_SHARD), []
    with raykg.PartitionPool(source) as pool:
        for read_ahead, padding_target in PADDING_TARGETS.items():
            sampler = raykg.PaddedBatchSampler(source, BATCH_SIZE, BATCHES_PER_STEP, seed=0, read_ahead=read_ahead)
            with raykg.Loader(sampler, pool=pool) as loader:
                ours = step_rate(touched(endless(loader), FIELDS[0]), scale) * len(table) / len(loader)
                padding = 100 * loader.stats()["padding_share"]
            rows.append(
                {
                    "`read_ahead`": str(read_ahead),
                    "DataLoader": figure(theirs[read_ahead] / 1e3),
                    "raykg": figure(ours / 1e3),
                    **speedup(ours / theirs[read_ahead], SPEED_TARGET),
                    "raykg's padding, %": figure(padding),
                    "Its target": at_most(padding_target, padding) if padding_target else "",
                }
            )
    yield Table(f"Thousands of sequences a second, from {len(table):,} in batches of {BATCH_SIZE}", rows)
