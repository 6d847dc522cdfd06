"""`time=` on `read` and `prepare`, and in what they save."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest

import raykg
from helpers import assert_same_steps, one_epoch
from raykg import KGDataset
from raykg.cli.stats import survey_columns
from whole_graphs import loader


def meetings(times, **options):
    names = [f"a{i}" for i in range(len(times))]
    return KGDataset.read(
        pa.table({"head": names, "relation": names, "tail": names, "at": times}), time="at", **options
    )


def ticks(graph):
    return graph.read_column("train", "time").tolist(), graph.time_unit


@pytest.mark.parametrize(
    ("times", "options", "expected"),
    [
        (["24", "-3"], {}, ([24, -3], None)),
        (["0,5", "3"], {"decimal": ","}, ([0.5, 3.0], None)),
        (np.array([7], np.uint8), {}, ([7], None)),
        (["3 Jan 1970", "31.12.1969", "1970-01-03"], {"date_format": False}, ([2, -1, 2], "D")),
        ([19700201], {"date_format": "%Y%m%d"}, ([31], "D")),
        (["02/01/1970", "13/01/1970"], {}, ([1, 12], "D")),
        (["1970-01-01T01:00:07+01:00", "1970-01-02"], {}, ([7, 86_400], "s")),
        ([datetime.date(1970, 1, 9)], {}, ([8], "D")),
        (pa.array([86_400 * 10**9], pa.timestamp("ns", "Asia/Tokyo")), {}, ([1], "D")),
        (pa.array([1500], pa.timestamp("ms")), {}, ([1_500_000], "us")),
    ],
)
def test_a_column_becomes_ticks(times, options, expected):
    graph = meetings(times, **options)
    assert (graph.has_time, ticks(graph), graph.extra_dict) == (True, expected, {})
    assert graph.extra_dtypes == {"time": np.asarray(expected[0]).dtype}


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["02/01/1970"], "day or the month first.*date_format"),
        (["1970-01-02", "soon"], "'soon' is neither"),
        ([True], "not bools"),
        ([np.inf], "infinite"),
        (pa.array([1], pa.timestamp("ns")), "whole microseconds"),
        ([1.0, np.nan], "row 2: the time is missing"),
        ([datetime.date(1970, 1, 9), None], "row 2: the time is missing"),
    ],
)
def test_what_is_no_time_is_refused(times, message):
    with pytest.raises(ValueError, match=message):
        meetings(times)


@pytest.mark.parametrize("missing", ["", "NULL", "####-##-##"])
def test_a_missing_time_is_a_bad_row(tmp_path, missing):
    path = tmp_path / "events.tsv"
    path.write_text(f"a\tr\tb\t{2**60 + 1}\nb\ts\tc\t{missing}\nb\tr\ta\t5\n")
    with pytest.raises(ValueError, match=r"line 2: .*skip_bad_rows"):
        KGDataset.read(path, time=3)
    graph = KGDataset.read(path, time=3, skip_bad_rows=True)
    assert (ticks(graph), graph.skipped_rows) == (([2**60 + 1, 5], None), {str(path): 1})
    assert (list(graph.entity_dict), list(graph.relation_dict)) == (["a", "b"], ["r"])


def test_a_vocabulary_keeps_its_unit():
    days, seconds = meetings(["1970-01-02"]), meetings(["1970-01-01T00:00:07"])
    assert ticks(meetings(["1969-12-31"], vocabulary=seconds)) == ([-86_400], "s")
    assert ticks(KGDataset.read(days, vocabulary=seconds)) == ([86_400], "s")
    for make, message in [
        (lambda: meetings(["1970-01-02T12:00"], vocabulary=days), "whole days"),
        (lambda: KGDataset.read(seconds, vocabulary=days), "whole days"),
        (lambda: meetings([19700102], vocabulary=days), "holds numbers, but the vocabulary's holds dates"),
        (lambda: meetings(["1970-01-02"], vocabulary=meetings([1])), "holds dates"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize("name", ["time", "day"])
def test_an_extra_column_becomes_the_time(name):
    rows = [("a", "r", "b", "1970-01-09", 0.5), ("b", "r", "c", "1970-01-02", 1.5)]
    before = KGDataset.read(rows, extra={name: 3, "weight": 4})
    for graph in (
        KGDataset.read(before, time=name),
        KGDataset.read(rows, time=3, extra={"weight": 4}, vocabulary=before),
    ):
        assert (ticks(graph), list(graph.extra_dtypes), graph.extra_dict) == (([8, 1], "D"), ["weight", "time"], {})
    with pytest.raises(ValueError, match="one of the dataset's extra columns"):
        KGDataset.read(before, time=3)
    with pytest.raises(ValueError, match="extra cannot have"):
        KGDataset.read(rows, time=3, extra={"time": 4})


def test_inspect_gives_the_first_and_the_last_time_as_dates():
    found = survey_columns(meetings(["2 Mar 2014", "1 Jan 1969"]))["time"]
    assert (found["lowest"], found["highest"]) == ("1969-01-01", "2014-03-02")


@pytest.mark.parametrize("times", [["1970-01-02"], [0.5]])
def test_a_saved_dataset_keeps_its_time(tmp_path, times):
    meetings(times).save(tmp_path)
    assert json.loads((tmp_path / "raykg-dataset.json").read_text())["version"] == 2
    assert KGDataset.read(tmp_path).has_time
    assert ticks(KGDataset.read(tmp_path)) == ticks(meetings(times))


@pytest.mark.usefixtures("cluster")
def test_a_store_keeps_its_time(tmp_path):
    rows = [f"e{i % 7}\tr\te{i % 5}\t{'' if i == 9 else f'{1 + i % 11} Jan 1970'}\n" for i in range(60)]
    (tmp_path / "events.tsv").write_text("".join(rows))
    graph = KGDataset.read(tmp_path / "events.tsv", time=3, skip_bad_rows=True)
    with pytest.warns(UserWarning, match="1 bad row"):
        raykg.prepare(tmp_path / "events.tsv", tmp_path / "store", 2, time=3, skip_bad_rows=True)
    store = raykg.open_store(tmp_path / "store")
    assert (store.has_time, ticks(store), store.extra_dict) == (True, ticks(graph), {})
    assert_same_steps([store.history("train", "1970-01-09", 3)], [graph.history("train", 8, 3)])
    with loader(store, neighbors=[2, -1], num_actors=1) as served:
        assert_same_steps(one_epoch(served), one_epoch(loader(graph, neighbors=[2, -1])))
    with pytest.raises(ValueError, match="whole days"):
        meetings(["1970-01-02T12:00"], vocabulary=store)
