"""Files whose content suggests a misreading: each is refused, with advice that gives the right graph."""

import random

import pytest

from raykg import KGDataset
from readers.graphs import ROLES, delimited, labelled, parquet, table

pytestmark = pytest.mark.filterwarnings("error")

RNG = random.Random(0)
ROWS = [(f"bird{RNG.randrange(60)}", RNG.choice(["eats", "fears"]), f"bird{RNG.randrange(60)}") for _ in range(240)]
NUMBERS = [(head[4:], relation, tail[4:]) for head, relation, tail in ROWS]
EDGES = [(head, "edge", tail) for head, _, tail in NUMBERS]
WITH_WORD = [*ROWS, ("prey", "eats", "bird1")]
BIPARTITE = [(head, relation, f"worm{tail[4:]}") for head, relation, tail in ROWS]
IDS = [(head, str(len(relation) - 4), tail) for head, relation, tail in NUMBERS]

# For each: the file's rows, the advice, the options that follow it, and the triples.
DOUBTS = {
    "relation last": ([(h, t, r) for h, r, t in ROWS], r"columns=\(0, 2, 1\)", {"columns": (0, 2, 1)}, ROWS),
    "relation first": ([(r, h, t) for h, r, t in ROWS], r"columns=\(1, 0, 2\)", {"columns": (1, 0, 2)}, ROWS),
    "after numbers": ([(h, t, r) for h, r, t in NUMBERS], r"columns=\(0, 2, 1\)", {"columns": (0, 2, 1)}, NUMBERS),
    "bipartite, last": ([(h, t, r) for h, r, t in BIPARTITE], r"=\(0, 2, 1\)", {"columns": (0, 2, 1)}, BIPARTITE),
    "bipartite, first": ([(r, h, t) for h, r, t in BIPARTITE], r"=\(1, 0, 2\)", {"columns": (1, 0, 2)}, BIPARTITE),
    "integers": ([(h, t, r) for h, r, t in IDS], r"=\(0, 2, 1\)", {"columns": (0, 2, 1), "integers": "labels"}, IDS),
    "row numbers": ([(n, *row) for n, row in enumerate(ROWS)], r"=\(1, 2, 3\)", {"columns": (1, 2, 3)}, ROWS),
    "numbered edges": (
        [(n, h, t) for n, (h, _, t) in enumerate(ROWS)],
        r"=\(1, 2\)",
        {"columns": (1, 2)},
        [(h, "edge", t) for h, _, t in ROWS],
    ),
    "a relation in the header": ([("from", "eats", "to"), *ROWS], "header=True", {"header": True}, ROWS),
    "numbered names": ([("gene_a", "effect", "gene_b"), *ROWS[:3]], "header=True", {"header": True}, ROWS[:3]),
    "words above identifiers": ([("drug", "effect", "ill"), *ROWS[:12]], "header=True", {"header": True}, ROWS[:12]),
    "words above numbers": ([("left", "how", "right"), *NUMBERS[:3]], "header=True", {"header": True}, NUMBERS[:3]),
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
        "end in dots.*delimiter='whitespace'",
        {"delimiter": "whitespace", "columns": (0, 1, 2)},
        ROWS,
    ),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_the_advice_gives_the_graph(load, case):
    rows, advice, options, triples = DOUBTS[case]
    with pytest.raises(ValueError, match=f"g.tsv'.*{advice}"):
        load("g.tsv", delimited(rows))
    assert labelled(load("g.tsv", delimited(rows), **options)) == triples


def test_n_triples_in_a_text_file(load):
    pytest.importorskip("pyoxigraph")
    content = delimited((f"<{h}>", f"<{r}>", f"<{t}> .") for h, r, t in ROWS)
    with pytest.raises(ValueError, match="format='ntriples'"):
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
        [*BIPARTITE, ("eats", "is", "a verb"), ("fears", "is", "a verb")],
        [("bird99", "mates with", "bird98"), *ROWS],
        [("wren", "nests in", "hedge"), *ROWS[:5]],
        [("Paris", f"property{n}", f"value{n}") for n in range(40)],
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
        "two relations as heads",
        "a new first row",
        "a new first row in a short file",
        "one head",
        "source last",
    ],
)
def test_clean_graphs_are_read(load, rows):
    assert len(labelled(load("g.tsv", delimited(rows)))) == len(rows) - (len(rows[0]) == 4)


def test_integers_without_a_header_are_refused(load):
    with pytest.raises(ValueError, match=r"only integers.*integers='ids'.*integers='labels'"):
        load("g.tsv", delimited(IDS))
    assert labelled(load("g.tsv", delimited(IDS), integers="labels")) == IDS
    assert labelled(load("g.tsv", delimited([ROLES, *IDS]))) == IDS
    assert labelled(load("g.parquet", parquet(table([tuple(map(int, row)) for row in IDS])))) == IDS


@pytest.mark.parametrize(("name", "save"), [("g.tsv", delimited), ("g.parquet", lambda rows: parquet(table(rows)))])
def test_integers_are_ids_or_labels_on_request(load, name, save):
    rows = [(10, 1, 2), (2, 0, 0)]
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


@pytest.mark.parametrize("options", [{}, {"columns": (0, 1, 2)}, {"ragged": True}])
@pytest.mark.parametrize("rows", [ROWS, BIPARTITE, IDS], ids=["plain", "bipartite", "integers"])
@pytest.mark.parametrize("name", ["test.tsv", "train_2.tsv"])
@pytest.mark.parametrize("layout", ["htr", "rht", "nhrt"])
def test_a_later_file_with_other_columns_is_refused(write, options, rows, name, layout):
    later = [[{"n": n, "h": h, "r": r, "t": t}[key] for key in layout] for n, (h, r, t) in enumerate(rows[200:])]
    folder = write({"train_1.tsv": delimited(rows[:200]), name: delimited(later)})
    with pytest.raises(ValueError, match=name):
        KGDataset.read(folder, integers="labels", **options)


def test_a_split_of_new_relations_needs_an_option_or_a_header(write):
    new = [(head, "mocks", tail) for head, _, tail in ROWS[:9]]
    for source in write({"train.tsv": delimited(ROWS), "test.tsv": delimited(new)}), {"train": ROWS, "test": new}:
        with pytest.raises(ValueError, match=r"test shares no relation with train.*new_relations=True"):
            KGDataset.read(source)
        assert labelled(KGDataset.read(source, new_relations=True), "test") == new
    assert labelled(KGDataset.read(write({"test.tsv": delimited([ROLES, *new])})), "test") == new


def test_a_shared_relation_may_come_last(write):
    train, test = [*ROWS * 200, ("a", "mocks", "b")], [*[("a", "envies", "b")] * 5000, ("b", "mocks", "a")]
    folder = write({"train.tsv": delimited(train), "test.tsv": delimited(test)})
    assert KGDataset.read(folder).splits == {"train": len(train), "test": len(test)}


def test_closing_dots_in_any_split_or_table(write):
    dotted = [(h, r, f"{t} .") for h, r, t in ROWS]
    folder = write({"train.tsv": delimited(ROWS), "test.tsv": delimited(dotted)})
    for source, option in (folder, {"format": "tsv"}), (table(dotted), {"columns": ROLES}):
        with pytest.raises(ValueError, match=f"end in dots.*{next(iter(option))}="):
            KGDataset.read(source)
        assert dotted[0][2] in KGDataset.read(source, **option).entity_dict


@pytest.mark.parametrize("options", [{"ragged": True}, {"extra": {"time": 3}}])
@pytest.mark.parametrize("header", [[], [ROLES]], ids=["bare", "as R writes it"])
def test_no_option_reads_a_row_number_as_the_head(load, header, options):
    with pytest.raises(ValueError, match=r"number the rows|must pick"):
        load("g.tsv", delimited([*header, *((n, *row) for n, row in enumerate(ROWS, 1))]), **options)


def test_ragged_is_not_advised_for_shifted_fields(load):
    with pytest.raises(ValueError, match="shifted") as caught:
        load("g.csv", delimited([*ROWS, ("Paris, TX", "eats", "bird1")], ","))
    assert "ragged=" not in str(caught.value)


def test_skipping_is_not_advised_if_many_rows_further_down_are_bad(load):
    dated = [(*row, 1999) for row in ROWS]
    with pytest.raises(ValueError, match=r"line 241: .*2,401 of 9,841 rows.*ragged=True$"):
        load("g.tsv", delimited([*ROWS, dated[0], *ROWS * 30, *dated * 10]))


def test_a_column_that_is_always_minus_one_is_no_truth_column(write):
    folder = write({"train.tsv": delimited(ROWS), "test.tsv": delimited((*row, -1) for row in ROWS)})
    with pytest.raises(ValueError, match="found 4 columns") as caught:
        KGDataset.read(folder)
    assert "truth_column" not in str(caught.value)
    with pytest.raises(ValueError, match="every triple of test"):
        KGDataset.read(folder, truth_column=3)
    assert labelled(KGDataset.read(folder, columns=(0, 1, 2)), "test") == ROWS


def test_a_new_first_row_is_a_header_only_where_new_labels_are_rare(load):
    first, words = (
        ("drug", "effect", "disease"),
        [f"{a}{b}{c}" for a in "abcdefgh" for b in "aeiou" for c in "klmnprst"],
    )
    sparse = [(words[n], words[100 + n % 20], words[200 + n]) for n in range(30)]
    assert labelled(load("g.tsv", delimited([first, *sparse]))) == [first, *sparse]
    dense = [(words[n % 300], words[n % 110], words[n * 7 % 290]) for n in range(1, 2000)]
    with pytest.raises(ValueError, match="header=True"):
        load("g.tsv", delimited([first, *dense]))


def test_a_header_that_starts_every_file(write):
    files = {f"{part}.csv": delimited([("drug", "effect", "disease"), *ROWS[:3]], ",") for part in ("train", "test")}
    with pytest.raises(ValueError, match="another file starts with it too"):
        KGDataset.read(write(files))
