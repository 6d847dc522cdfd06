"""Times as ticks, `history` and `edges`."""

import datetime
import pickle

import numpy as np
import pytest
import torch

from raykg import KGDataset

UTC = datetime.timezone.utc


def chain(times, **options):
    triples = [(i, 0, i + 1) for i in range(len(times))]
    return KGDataset(len(times) + 1, 1, {"train": triples}, time={"train": times}, **options)


@pytest.mark.parametrize(
    ("times", "ticks", "unit"),
    [
        ([3, -1], [3, -1], None),
        (np.array([0.5, 2], np.float32), [0.5, 2.0], None),
        (torch.tensor([7], dtype=torch.int32), [7], None),
        (["1970-01-03", "31.12.1969"], [2, -1], "D"),
        ([datetime.date(1970, 1, 2), datetime.datetime(1970, 1, 1, 0, 0, 5)], [86_400, 5], "s"),
        ([datetime.datetime(1970, 1, 2, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=1)))], [1], "D"),
        (np.array(["1969-12-31T23:59:59.5"], "M8[ms]"), [-500_000], "us"),
        (np.array(["1970-02"], "M8[M]"), [31], "D"),
    ],
)
def test_times_become_ticks(times, ticks, unit):
    graph = chain(times)
    column = graph.extra["train"]["time"]
    assert (graph.has_time, graph.time_unit, column.tolist()) == (True, unit, ticks)
    assert (column.dtype, column.flags.writeable) == (np.asarray(ticks).dtype, False)


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([1.0, np.nan], {}, "missing"),
        (np.array(["NaT"], "M8[D]"), {}, "missing"),
        (["2014-03-02", None], {}, "'None' is neither"),
        (["02/03/2014"], {}, "day or the month first"),
        (np.array([1], "M8[ns]"), {}, "whole microseconds"),
        (["2014-03-02T10:00"], {"time_unit": "D"}, "2014-03-02T10:00:00, but .* whole days"),
        ([0.5], {"time_unit": "D"}, "cannot hold"),
        ([[1, 2]], {}, "shape"),
        ([1], {"extra": {"train": {"time": [1]}}}, "extra cannot have"),
    ],
)
def test_bad_times_are_refused(times, options, message):
    with pytest.raises(ValueError, match=message):
        chain(times, **options)


@pytest.mark.parametrize("scale", [1, 0.25])
def test_history_is_the_rows_in_a_window(scale):
    rng, names = np.random.default_rng(0), ["train", "valid", "test", "other"]
    triples = {name: rng.integers(5, size=(40, 3)) for name in names}
    times = {name: scale * rng.integers(-5, 15, size=40) for name in names}
    graph = KGDataset(5, 5, triples, time=times)
    size = len(pickle.dumps(graph))
    for split, history in zip(names, [names[:1], names[:2], names[:3], names[:1]]):
        rows = [(*triple, time) for name in history for triple, time in zip(triples[name].tolist(), times[name])]
        for before, window in [(3, None), (torch.tensor(2), 2), (2.5, 1.5), (3, 1.5), (-9, None), (99, 10**30)]:
            found = graph.history(split, before, window)
            expected = [row for row in rows if float(before) - (window or np.inf) <= row[3] < before]
            assert list(zip(*(each.tolist() for each in found.values()))) == sorted(expected, key=lambda row: row[3])
            found.time.zero_(), found.head.zero_()  # which must not reach the next call
    assert len(pickle.dumps(graph)) == size


def test_history_takes_dates():
    graph = chain(["2014-03-01", "2014-03-02", "2014-03-03"])
    for before in ["3 Mar 2014", datetime.date(2014, 3, 3), datetime.datetime(2014, 3, 3, tzinfo=UTC), 16132]:
        assert graph.history("train", before, window=1).head.tolist() == [1]
    with pytest.raises(ValueError, match="whole days"):
        graph.history("train", "2014-03-03 12:00")
    with pytest.raises(ValueError, match="plain numbers"):
        chain([1]).history("train", "2014-03-03")
    with pytest.raises(ValueError, match="time="):
        KGDataset(2, 1, {"train": [(0, 0, 1)]}, extra={"train": {"time": [1]}}).history("train", 2)


def test_edges_are_the_triples_and_then_their_inverses():
    graph = KGDataset(4, 2, {"train": [(0, 0, 1)], "valid": [(2, 1, 3)]})
    assert [each.tolist() for each in graph.edges()] == [[[0, 1], [1, 0]], [0, 2]]
    assert [each.tolist() for each in graph.edges(["valid", "train"])] == [[[2, 0, 3, 1], [3, 1, 2, 0]], [1, 0, 3, 2]]
    with pytest.raises(ValueError, match="none twice"):
        graph.edges(["train", "train"])


@pytest.mark.parametrize("first", [-40_000, 65_000, 2**62])
@pytest.mark.parametrize("span", [2**16 - 1, 2**16])
def test_times_are_sorted_wherever_they_start_and_however_far_they_reach(first, span):
    times = [first + span, first + 600, first, first + 600]
    graph = KGDataset(4, 1, {"train": [[row, 0, 0] for row in range(4)]}, time={"train": times})
    assert graph.history("train", first + span + 1).head.tolist() == [2, 1, 3, 0]
