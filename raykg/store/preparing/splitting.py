"""Splits the chunks of train at random, by the rule in `raykg.ingest.splitting`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from raykg.folders import Folder
from raykg.ids.arrays import from_batch, to_batch
from raykg.ingest.splitting import deal, lowest_draws
from raykg.readers.interface import PARTS
from raykg.store.preparing.chunks import ChunkedGraph
from raykg.store.preparing.parcels import Parcel
from raykg.store.preparing.workspace import Workspace


def split_train(work: Workspace, graph: ChunkedGraph, shares: Sequence[float], seed: int) -> None:
    """Replaces the splits of `graph`, of which only train has triples, with train, valid and test."""
    chunks, scratch = graph.splits["train"], work.scratch()
    lowest = work.run_one("Splitting (1/2)", partial(_lowest_draws, graph.scratch, *graph.counts, seed), chunks)
    groups = work.grouped(chunks, lambda chunk: chunk.n_bytes)
    by_group = work.run("Splitting (2/2)", partial(_deal, scratch, lowest, shares, seed), groups)
    dealt = [parts for group in by_group for parts in group]
    graph.replace_chunks({name: list(filter(len, parts)) for name, parts in zip(PARTS, zip(*dealt))}, scratch)


def _lowest_draws(folder: Folder, n_entity: int, n_relation: int, seed: int, chunks: Sequence[Parcel]) -> Parcel:
    """Returns a parcel with one part for the entities, and one for the relations."""
    found = lowest_draws((chunk.columns()["triples"] for chunk in chunks), n_entity, n_relation, seed)
    return Parcel.write(folder, [to_batch({"draw": draws}) for draws in found])


def _deal(
    folder: Folder, lowest: Parcel, shares: Sequence[float], seed: int, chunks: Sequence[Parcel]
) -> list[list[Parcel]]:
    draws, dealt = (lowest.columns(0)["draw"], lowest.columns(1)["draw"]), []
    for rows in (chunk.part() for chunk in chunks):
        parts = deal(from_batch(rows)["triples"], draws, shares, seed)
        dealt.append([Parcel.write(folder, [rows.filter(parts == part)]) for part in range(len(PARTS))])
    return dealt
