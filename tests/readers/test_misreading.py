"""Files whose content suggests a misreading: each gets a warning, whose advice gives the right graph in silence."""

import random

import pytest

from raykg.graph.dataset import KGDataset
from readers.graphs import ROLES, delimited, labelled, parquet, table

pytestmark = pytest.mark.filterwarnings("error")

RNG = random.Random(0)
ROWS = [(f"bird{RNG.randrange(60)}", RNG.choice(["eats", "fears"]), f"bird{RNG.randrange(60)}") for _ in range(240)]
NUMBERS = [(head[4:], relation, tail[4:]) for head, relation, tail in ROWS]
EDGES = [(head, "edge", tail) for head, _, tail in NUMBERS]
WITH_WORD = [*ROWS, ("prey", "eats", "bird1")]

# For each: the file's rows, the advice, the options that follow it, and the triples.
DOUBTS = {
    "relation last": ([(h, t, r) for h, r, t in ROWS], r"columns=\(0, 2, 1\)", {"columns": (0, 2, 1)}, ROWS),
    "relation first": ([(r, h, t) for h, r, t in ROWS], r"columns=\(1, 0, 2\)", {"columns": (1, 0, 2)}, ROWS),
    "after numbers": ([(h, t, r) for h, r, t in NUMBERS], r"columns=\(0, 2, 1\)", {"columns": (0, 2, 1)}, NUMBERS),
    "weights": (
        [(h, t, f"0.{h}{t}") for h, _, t in EDGES],
        r"weights.*columns=\(0, 1\)",
        {"columns": (0, 1), "integers": "labels"},
        EDGES,
    ),
    "a label in the header": ([("hunter", "verb", "prey"), *WITH_WORD], "header=True", {"header": True}, WITH_WORD),
    "relation in the header": ([("bird1", "Relation", "prey"), *WITH_WORD], "header=True", {"header": True}, WITH_WORD),
    "provenance": (
        [("drug", "relation", "target", "source"), *((*row, "atlas") for row in ROWS)],
        r"columns=\('drug', 'relation', 'target'\)",
        {"columns": ("drug", "relation", "target")},
        ROWS,
    ),
    "closing dots": (
        [(h, r, f"{t} .") for h, r, t in ROWS],
        "ends in a dot.*delimiter='whitespace'",
        {"delimiter": "whitespace", "columns": (0, 1, 2)},
        ROWS,
    ),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_the_advice_gives_the_graph(load, case):
    rows, advice, options, triples = DOUBTS[case]
    with pytest.warns(UserWarning, match=f"g.tsv'.*{advice}") as caught:
        load("g.tsv", delimited(rows))
    assert [warning.filename.endswith("conftest.py") for warning in caught] == [True]
    assert labelled(load("g.tsv", delimited(rows), **options)) == triples


def test_n_triples_in_a_text_file(load):
    pytest.importorskip("pyoxigraph")
    content = delimited((f"<{h}>", f"<{r}>", f"<{t}> .") for h, r, t in ROWS)
    with pytest.warns(UserWarning, match="format='ntriples'"):
        load("g.txt", content)
    assert labelled(load("g.txt", content, format="ntriples")) == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        NUMBERS,
        [(h, r, f"worm{t}") for h, r, t in ROWS],
        [(h, int(t) % 5, f"worm{t}") for h, _, t in NUMBERS],
        [(h, r, f"{t}.5") for (h, r, _), (_, _, t) in zip(ROWS, NUMBERS)],
        [*((h, r, f"worm{t}") for h, r, t in ROWS), ("eats", "is", "a verb")],
        [(f"{h:0>4}", len(r), f"{t:0>4}") for h, r, t in NUMBERS],
        [(ROWS[0][0], "sings", "song"), *ROWS[:5]],
        [("target", "relation", "source", "year"), *((*row, 1999) for row in ROWS)],
    ],
    ids=[
        "plain",
        "numbers",
        "bipartite",
        "ratings",
        "values",
        "a relation as a head",
        "padded",
        "small",
        "source last",
    ],
)
def test_clean_graphs_get_no_warning(load, rows):
    assert len(labelled(load("g.tsv", delimited(rows)))) == len(rows) - (len(rows[0]) == 4)


@pytest.mark.parametrize(("name", "save"), [("g.tsv", delimited), ("g.parquet", lambda rows: parquet(table(rows)))])
def test_integers_are_ids_or_labels_on_request(load, name, save):
    rows = [(10, 1, 2), (2, 0, 0)]
    with pytest.warns(UserWarning, match="all integers.*integers='ids'"):
        assert load(name, save(rows)).entity_dict == ["0", "10", "2"]
    assert load(name, save(rows), integers="labels").entity_dict == ["0", "10", "2"]
    dataset = load(name, save(rows), integers="ids")
    assert (dataset.triples["train"].tolist(), dataset.n_entity, dataset.entity_dict) == (
        [[10, 1, 2], [2, 0, 0]],
        11,
        None,
    )
    for bad in (-1, 2**31):
        with pytest.raises(ValueError, match=f"(line|row) 3: the tail is '{bad}', but ids run from 0 to"):
            load(name, save([*rows, (0, 0, bad)]), integers="ids")


def test_an_edge_list_of_ids(load):
    assert load("g.tsv", "10\t2\n", integers="ids").triples["train"].tolist() == [[10, 0, 2]]


@pytest.mark.parametrize(
    "files",
    [
        {
            f"{part}_{k}.tsv": [row for n, row in enumerate(ROWS) if (n % n_fold == k) == (part == "test")]
            for part in ("train", "test")
            for k in range(n_fold)
        }
        for n_fold in (2, 5)
    ]
    + [{"train_1.tsv": ROWS[:20], "train_2.tsv": ROWS}, {"train_1.tsv": ROWS[:20], "train_50.tsv": ROWS[20:]}],
    ids=["two folds", "five folds", "nested", "shares"],
)
def test_folds_and_subsets_are_told_from_parts(write, files):
    folder = write({name: delimited(rows) for name, rows in files.items()})
    with pytest.warns(UserWarning, match=r"train_\d\.tsv'.*folds or subsets.*glob"):
        KGDataset.read(folder)
    assert labelled(KGDataset.read(folder / "*1.*")) == files["train_1.tsv"]


def test_parts_get_no_warning(write):
    files = {f"train_{n}.tsv": delimited([ROLES, *ROWS[n * 80 : n * 80 + 80]]) for n in range(3)}
    assert labelled(KGDataset.read(write(files))) == ROWS
