"""Dates in extra columns are read by date, and never by their spelling."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from raykg import KGDataset


def read(values, **options):
    rows = (
        {split: [(*"arb", value) for value in its] for split, its in values.items()}
        if isinstance(values, dict)
        else None
    )
    return KGDataset.read(rows or [(*"arb", value) for value in values], extra={"when": 3}, **options)


def column(values, **options):
    dataset = read(values, **options)
    return dataset.extra["train"]["when"].tolist(), list(dataset.extra_dict["when"])


def as_written(labels):
    """A graph whose dates were numbered as text."""
    extra = {"extra": {"train": {"when": [0]}}, "extra_dict": {"when": labels}}
    return KGDataset(2, 1, {"train": [[0, 0, 1]]}, None, ["a", "b"], ["r"], **extra)


def test_all_spellings_of_a_day_share_an_id():
    spellings = [
        "2014-03-02",
        "2014-3-2",
        "2014/03/02",
        "2014.03.02",
        "02.03.2014",
        "2.3.2014",
        "2 Mar 2014",
        "02-MAR-2014",
        "02mar2014",
        "2nd of March 2014",
        "2. 3. 2014",
        "2014-03-02T00Z",
        "2014-03-02+00:00",
        "March 2, 2014",
        "Mar. 2nd, 2014",
        "Sunday, 2 March 2014",
        "2014-Mar-02",
        "+2014-03-02T00:00:00Z",
        "2014-03-02 00:00:00.000",
        " 2014-03-02 ",
        '"2014-03-02"^^xsd:date',
        "2014年3月2日",
        "20140302T000000Z",
        "2014-03-01T24:00:00",
        "2 Mar 2014 12:00 AM",
    ]
    assert column([*spellings, "31 Dec 2013"]) == ([1] * len(spellings) + [0], ["2013-12-31", "2014-03-02"])


def test_all_spellings_of_an_instant_share_an_id():
    spellings = [
        "2014-03-02T13:30:00",
        "2014-03-02 13:30",
        "2014-03-02T13:30:00Z",
        "2014-03-02T19:00:00+05:30",
        "2014-03-02 08:30:00-05",
        "2014-03-03T00:30+1100",
        "Sun, 02 Mar 2014 13:30:00 GMT",
        "Sun Mar  2 14:30:00 +0100 2014",
        "March 2, 2014 at 1:30 PM",
    ]
    expected = [1] * len(spellings) + [0], ["2014-03-02T00:00:00", "2014-03-02T13:30:00"]
    assert column([*spellings, "2014-03-02"]) == expected


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S.%f", "%d/%m/%Y %H:%M:%S,%f", "%b %d %Y %I:%M:%S.%f %p"])
def test_random_instants_come_back_in_order(spelling):
    instants = np.random.default_rng(0).integers(-(10**16), 10**16, 300).astype("M8[us]")
    ids, labels = column([instant.strftime(spelling) for instant in instants.tolist()])
    assert (labels, ids) == (list(map(str, np.sort(instants))), instants.argsort().argsort().tolist())


def test_nanoseconds_stay_apart_in_any_year():
    values = ["1500-01-01T00:00:00.000000002", "1500-01-01T00:00:00.000000001"]
    assert column(values) == ([1, 0], values[::-1])


def test_early_partial_and_missing_dates():
    values = [
        "1998-##-##",
        "1998-00-00",
        "1998-05",
        "May 1998",
        "19##-##-##",
        "843-01-01",
        "-431-01-01",
        "+12000-01-01",
    ]
    missing = ["", "####-##-##", "0000-00-00", "NULL", "NA", "n/a", "None", r"\N"]
    labels = ["-0431-01-01", "0843-01-01", "1900-01-01", "1998-01-01", "1998-05-01", "+12000-01-01"]
    assert column(values + missing) == ([3, 3, 4, 4, 2, 1, 0, 5] + [-1] * 8, labels)
    assert column(labels) == (list(range(6)), labels)


def test_any_value_in_any_split_settles_the_order_of_day_and_month():
    train = ["01/02/2014", "2-1-2014"]
    assert column({"train": train, "test": ["25/03/2014"]})[0] == [1, 0]
    assert column({"train": train, "test": ["03/25/2014"]})[0] == [0, 1]
    assert column(["02/02/2014", "1/1/2014"])[0] == [1, 0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2014", "2014-03-25"], "'01/02/2014' may have the day or the month first"),
        (["25/03/2014", "03/26/2014"], "the day comes first in '25/03/2014', but the month in '03/26/2014'"),
        (["25/03/14"], "'25/03/14' cannot"),
        (["25-Mar-14"], "'25-Mar-14' cannot"),
        (["2014-02-28", "2014-02-30"], "'2014-02-30' cannot"),
        (["2014-02-28 25:00"], "cannot"),
        (["2014-02-28 10:00 EST"], "cannot"),
        (["2 März 2014"], "cannot"),
        (["2014-02-27", "2014-02-28", *["last spring"] * 3], "'last spring' cannot"),
    ],
)
def test_what_is_in_doubt_is_refused_unless_it_is_text(values, message):
    with pytest.raises(ValueError, match=f"'when' has dates, but .*{message}.*date_format"):
        read(values)
    assert column(values, date_format=False) == column(values, text_columns=["when"])
    assert column(values, date_format=False)[1] == sorted(set(values))


def test_a_format_settles_it():
    labels = ["2013-12-31", "2014-01-02", "2014-02-01"]
    assert column(["02/01/14", "NA", "01/02/14", "2013-12-31"], date_format="%m/%d/%y") == ([2, -1, 1, 0], labels)
    assert column(["20140201", "20131231", "20140102"], date_format="%Y%m%d") == ([2, 0, 1], labels)
    assert column(["2014", "2013", "2013-5"], date_format="%Y")[0] == [2, 0, 1]
    assert read(["201432"], date_format="%Y%m%d").extra["train"]["when"].tolist() == [201432]
    with pytest.raises(ValueError, match="'25/03/2014' cannot"):
        read(["01/02/2014", "25/03/2014"], date_format="%m/%d/%Y")


@pytest.mark.parametrize("values", [["1.2.3", "10.0.12"], ["123-45-67"], ["2014-3-2", "May", "a"], ["note 12"]])
def test_other_text_stays_as_it_is(values):
    assert column(values)[1] == values


def test_numbers_stay_numbers():
    assert read(["1998", "20140302"]).extra["train"]["when"].tolist() == [1998, 20140302]


def test_the_constructor_reads_dates_too():
    dataset = KGDataset(2, 1, {"train": [[0, 0, 1]] * 2}, extra={"train": {"when": ["1/2/2014", "12/31/2013"]}})
    assert (dataset.extra["train"]["when"].tolist(), dataset.extra_dict["when"]) == (
        [1, 0],
        ["2013-12-31", "2014-01-02"],
    )


def test_a_vocabulary_of_dates_as_they_were_written_keeps_its_ids(tmp_path):
    old = as_written(["1/2/2014", "12/31/2013", "2 Jan 2014", "NULL"])
    old.save(tmp_path)
    assert KGDataset.read(tmp_path).extra_dict["when"] == old.extra_dict["when"]
    ids, labels = column(["2014-01-02", "31.12.2013", "NULL", "3/4/2014"], vocabulary=tmp_path)
    assert (ids, labels) == ([0, 1, -1, 4], ["2014-01-02", "2013-12-31", "2014-01-02", "NULL", "2014-03-04"])
    assert KGDataset.read(tmp_path, vocabulary=read(["2013-01-01", "2014-01-02"])).extra["train"]["when"].tolist() == [
        1
    ]


def test_a_vocabulary_in_doubt_needs_a_format():
    for labels, date_format in [(["01/02/2014", "02/01/2014"], "%d/%m/%Y"), (["01/02/14", "02/01/14"], "%d/%m/%y")]:
        with pytest.raises(ValueError, match="date_format"):
            read(["2014-01-02"], vocabulary=as_written(labels))
        assert column(["2014-01-02"], vocabulary=as_written(labels), date_format=date_format)[0] == [1]


def test_days_keep_their_ids_when_times_of_day_join_them():
    ids, labels = column(["2014-03-02 09:00", "2014-03-02 00:00"], vocabulary=read(["2014-03-02"]))
    assert (ids, labels) == ([1, 0], ["2014-03-02T00:00:00", "2014-03-02T09:00:00"])
    assert column(["2 Mar 2014"], vocabulary=as_written(labels), unknown="error")[0] == [0]


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("ms", "Asia/Tokyo")])
def test_typed_dates_and_text_match_each_other(kind):
    days = pa.array([datetime.date(2014, 3, 2)]).cast(pa.timestamp("ms")).cast(kind)
    old = as_written(days)
    assert read(["NA", "1 Mar 2014", "2014/03/02"], vocabulary=old).extra["train"]["when"].tolist() == [-1, 1, 0]
    with pytest.raises(ValueError, match=r"cannot hold 2014-03-02T00:00:00\.000001"):
        read(["2014-03-02 00:00:00.000001"], vocabulary=old)
    table = pa.table({"head": ["a"], "relation": ["r"], "tail": ["b"], "when": days})
    new = KGDataset.read(table, extra=["when"], vocabulary=read(["2014-03-01", "2014-03-02"]))
    assert new.extra["train"]["when"].tolist() == [1]


@pytest.mark.parametrize(
    "labels",
    [
        ["2014-03-01", "2014-03-25"],
        ["1 Mar 2014", "25/03/2014"],
        [datetime.date(2014, 3, 1), datetime.date(2014, 3, 25)],
    ],
)
def test_look_ups_take_any_spelling(labels):
    labels = as_written(labels).extra_dict["when"]
    wanted = ["March 25, 2014", datetime.date(2014, 3, 1), datetime.datetime(2014, 3, 25), np.datetime64("2014-03-01")]
    assert labels.ids(wanted).tolist() == list(map(labels.index, wanted)) == [1, 0, 1, 0]
    assert labels.ids(np.array(["2014-03-25"], "M8[ns]")).tolist() == [1]
    assert ("03/25/2014" in labels, "2014-03-02" in labels, "01/03/2014" in labels, 7 in labels) == (True, *[False] * 3)
    with pytest.raises(ValueError, match="is not among"):
        labels.ids([datetime.date(2014, 3, 1), datetime.datetime(2014, 3, 25, 12)])
    with pytest.raises(ValueError, match="the day or the month first"):
        labels.ids(["01/03/2014"])
