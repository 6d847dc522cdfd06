"""The content of one TSV or CSV file."""

import bz2
import csv
import gzip
import lzma
import random

import pyarrow as pa
import pytest

from raykg import KGDataset
from raykg.readers.interface import MAX_LABEL_BYTES
from raykg.readers.text.blocks import MAX_LINE_BYTES
from readers.graphs import AB, labelled

MANY = "".join(f"e{n},r{n % 3},e{n + 1}\n" for n in range(150))


@pytest.mark.parametrize(
    "triples",
    [
        [("nan", "r", "NA"), ("null", "r", "None")],
        [("007", "1", "7"), ("7.0", "1", "7e0")],
        [('"big', "r", "b"), ("c", "r", '9"')],
        [("#a", "r", "C#"), ("back\\slash", "r", "x,y;z")],
        [("São Paulo", "is in", "Brasil\u00a0"), ("\u00a0", "r", "a\u2028b\x0cc")],
        [("a", "r", "b"), ("a", "r", "b")],
    ],
)
def test_labels_are_kept_as_written(load, triples):
    assert labelled(load("g.tsv", "\n".join(map("\t".join, triples)))) == triples


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("g.tsv", "\ufeffa\tr\tb\r\n\r\nb\ts\tc", {}),
        ("g.tsv", "\ufeff\r\n\r\nhead\trelation\ttail\r\na\tr\tb\r\nb\ts\tc", {}),
        ("g.tsv", "\ufeffa\tr\tb\n\ufeffb\ts\tc\n", {}),
        ("g.sif", "source\tmetaedge\ttarget\na\tr\tb\nb\ts\tc\n", {}),
        ("g.tsv", "a\tr\tb\rb\ts\tc\r", {}),
        ("g.tsv", "\t\t\n  \na\tr\tb\n\t\n \t \t \n\t\t\t\t\nb\ts\tc\n", {}),
        ("g.tsv", "a\tr\tb\t\nb\ts\tc\t\n", {}),
        ("g.tsv", "node2\tid\tLABEL\tnode1\nb\t1\tr\ta\nc\t\ts\tb\n", {}),
        ("g.tsv", "source\tmetaedge\ttarget\na\tr\tb\nb\ts\tc\n", {}),
        ("g.tsv", "a\tb\tr\t0.5\nb\tc\ts\t0.1\n", {"columns": (0, 2, 1)}),
        ("g.tsv", "a\tr\tb\nb\ts\tc\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("g.tsv", '"a"\t"r"\t"b"\n"b"\t"s"\t"c"\n', {"format": "csv"}),
        ("g.txt", "a r b\nb s c\n", {"delimiter": " "}),
        ("g.dat", "a,r,b\nb,s,c\n", {"format": "csv"}),
        ("g.csv", "Object,Subject,Predicate\nb,a,r\n,,\nc,b,s\n", {}),
        ("g.csv", "a;r;b\nb;s;c\n", {}),
        ("g.csv", "a\tr\tb\nb\ts\tc\n", {}),
        ("g.csv", "\ufeffsep=;\r\na;r;b\r\nb;s;c\r\n", {}),
        ("g.csv", "sep=|\nhead|relation|tail\na|r|b\nb|s|c\n", {}),
        ("g.csv", "head, relation, tail\na, r, b\nb, s, c \n", {}),
        ("g.csv", '"a","r","b"\n"","",""\n"b","s","c"\n', {}),
        ("g.csv", ",head,relation,tail\n0,a,r,b\n1,b,s,c\n", {}),
        ("g.csv", "head,relation,tail,\na,r,b\nb,s,c\n", {}),
        ("g.csv", "head,relation,tail\na,r,b,\nb,s,c,\n", {}),
        ("g.csv", "head,relation,tail,label\na,r,b,1\nb,s,c,2\n", {}),
        ("g.csv", "source,target,edge_type\na,b,r\nb,c,s\n", {}),
        ("g.csv", "src,dst,etype\na,b,r\nb,c,s\n", {}),
        ("g.csv", "relation_id,sourceId,targetId,relationType\n7,a,b,r\n8,b,c,s\n", {}),
        ("g.csv", "subject_id,predicate_id,object_id\na,r,b\nb,s,c\n", {}),
        ("g.csv", "head,relation,tail\nb,r,a\nc,s,b\n", {"columns": (2, 1, 0)}),
        ("g.csv", "drug,effect,disease\na,r,b\nb,s,c\n", {"header": True}),
        ("g.csv", "y,x,kind\nb,a,r\nc,b,s\n", {"columns": ["x", "kind", "y"]}),
        ("g.csv", "My graph\n\nhead,relation,tail\na,r,b\nb,s,c\n", {"header": 3}),
        ("g.csv", ":END_ID,name:START_ID,:TYPE,since:int\nb,a,r,1\nc,b,s,2\n", {}),
        ("g.csv", "~id,~from,~to,~label\n1,a,b,r\n2,b,c,s\n", {}),
        ("g.kg", "head_id:token\trelation_id:token\ttail_id:token\na\tr\tb\nb\ts\tc\n", {}),
        ("g.tsv", "?o\t?p\t?s\nb\tr\ta\nc\ts\tb\n", {}),
        ("g.tsv", "?item\t?how\t?value\na\tr\tb\nb\ts\tc\n", {}),
        ("g.tsv", "item:token\thow:token\tvalue:token\na\tr\tb\nb\ts\tc\n", {}),
        ("g.csv", "s,p,o\na,r,b\nb,s,c\n", {}),
        ("g.tsv", "id\tnode1\trelation\tnode2\tnode1;label\n1\ta\tr\tb\tA\n2\tb\ts\tc\tB\n", {}),
        ("g.csv", "X Index,Relation,Y Index\na,r,b\nb,s,c\n", {}),
        ("g.csv", "head,relation,tail\n-,-,-\na,r,b\nb,s,c\n", {}),
        ("g.csv", "head,relation,tail,weight\n,,,[-]\na,r,b,1.5\nb,s,c,2\n", {}),
        ("g.txt", "  a   r \t b \r\n \n\tb s    c", {"delimiter": "whitespace"}),
        ("g.tsv", "a\tr\tb\tsince\t1999\nb\ts\tc\n", {"ragged": True}),
        ("g.tsv.xz", lzma.compress(b"a\tr\tb\nb\ts\tc\n"), {}),
        ("G.TSV.GZ", gzip.compress(b"a\tr\tb\nb\ts\tc\n"), {}),
        ("g.csv.bz2", bz2.compress(b"a,r,b\nb,s,c\n"), {}),
        ("g.csv.zst", pa.compress(b"a,r,b\nb,s,c\n", "zstd", asbytes=True), {}),
    ],
)
def test_reads_as_the_clean_file(load, name, content, options):
    dataset = load(name, content, **options)
    assert labelled(dataset) == AB
    assert dataset.skipped_rows == {}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("g.tsv", "a\tr\tb\n\n\na\tx\tr\tc\n", {}, "line 4: expected 3 fields, found 4.*skip_bad_rows"),
        ("g.tsv", "a\tx\tr\tc\na\tr\tb\n", {}, "line 1: expected 3 fields, found 4"),
        ("g.tsv", "a\tr\tb\t\na\tx\tr\tc\n", {}, "line 2: expected 3 fields, found 4"),
        ("g.tsv", "a\tr\tb\r\n\r\na\t \tb\r\n", {}, "line 3: the relation is empty"),
        ("g.csv", 'a,r,b\n"a"," ","b"\n', {}, "line 2: the relation is empty"),
        ("g.tsv", "a\tr\tb\t1\nb\ts\tc\t2\n", {}, "line 1: found 4 columns and no known header.*columns="),
        ("g.tsv", "a\tr\tb\n", {"columns": (0, 1, 3)}, "line 1: columns=.*three different"),
        ("g.tsv", "a\tr\tb\n", {"columns": (0, 1, 1)}, "line 1: columns=.*three different"),
        ("g.tsv", b"a\tr\tb\n" * 200 + b"caf\xe9\tr\tb\n", {"skip_bad_rows": True}, "line 201: .*encoding="),
        ("g.tsv", b"a\tr\tb\n" * 200 + b"caf\xe9\tr\n", {"skip_bad_rows": True}, "line 201: .*encoding="),
        ("g.tsv", "a\tr\tb\n".encode("utf-16"), {}, "line 1: .*encoding="),
        ("g.tsv", "a\tr\tb\n".encode("utf-16-le"), {}, "line 1: .*encoding="),
        ("g.tsv", "a\tr\tb\n\n", {"encoding": "utf-16"}, "not utf-16 text"),
        ("g.tsv", "\n\n", {}, "no training triples"),
        ("g.tsv", "head\trelation\ttail", {}, "no training triples"),
        ("g.tsv.gz", gzip.compress(b"a\tr\tb\n" * 999)[:-9], {}, "could not be read as gzip"),
        ("g.txt", "a r b\n", {}, "line 1: .*delimiter=' '"),
        ("g.txt", "a,r,b\n", {}, "line 1: .*delimiter=','"),
        ("g.csv", "Paris, TX, US;in;USA\n", {}, "both ',' and ';'.*delimiter="),
        ("g.csv", "My graph\nhead,relation,tail\na,r,b\n", {}, "line 2: .*title.*header=2"),
        ("g.csv", "Graph, v2, May\n\nhead,relation,tail\na,r,b\n", {"header": True}, "line 3: .*header=3"),
        ("g.csv", "Graph,,\nx,y,z\na,r,b\n", {"columns": ("x", "y", "z")}, "line 2: .*header=2"),
        ("g.csv", "Graph, v2, May\n" + MANY, {}, "line 1: .*header=True.*header=False"),
        ("g.csv", "drug,effect,disease\n" + MANY, {}, "line 1: .*header=True"),
        ("g.csv", "Graph\nx,y,z\n" + MANY, {}, "line 2: .*header=2"),
        ("g.csv", "Graph\n" + MANY, {}, "line 1: .*title.*header="),
        ("g.csv", "Graph\nx,y,z\n" + MANY, {"skip_bad_rows": True}, "line 2: .*header=2"),
        ("g.csv", "from,to,type\na,b,r\n", {}, "line 1: .*header=True"),
        ("g.csv", "head_name,rel_name,tail_name\na,r,b\n", {}, "line 1: .*header=True"),
        ("g.csv", "h,r,t\na,s,b\n", {}, "line 1: .*header=True"),
        ("g.csv", "head,relation\na,r\n", {}, "line 1: .*header=True"),
        ("g.csv", "relation,tail\nr,b\n", {"header": True}, "line 1: .*columns="),
        ("g.txt", "<urn:a> <urn:r> <urn:b> .\n", {}, "line 1: .*format='ntriples'"),
        ("g.txt", "a  r   b\n", {}, "line 1: .*delimiter='whitespace'"),
        ("g.csv", "a r b\n", {"delimiter": "whitespace"}, "no quoting.*format='tsv'"),
        ("g.csv", "from,to,type\na,b,r\n", {"header": True}, "line 1: .*columns="),
        ("g.csv", "x,y,z\na,r,b\n", {"columns": ("x", "y", "w")}, r"line 1: the header \['x', 'y', 'z'\]"),
        ("g.csv", "x,y,z\n\na,r,b\n", {"header": 2}, "line 2: header=2"),
        ("g.csv", "x,y,z\na,r,b\n", {"header": 9}, "header=9"),
        ("g.csv", ",0,1,2\n0,a,r,b\n", {}, "line 1: found 4 columns"),
        ("g.csv", "head,relation,tail\n0,a,r,b\n", {}, "line 2: expected 3 fields, found 4"),
        ("g.csv", "head,relation,tail\na,r,b\nhead,relation,tail\n", {}, "line 3: the header is repeated"),
        ("g.csv", 'a,r,"two\nlines"\nb,s\n', {}, "line 3: expected 3 fields, found 2"),
        ("g.csv", MANY + 'a,r,"b\nb,s,c\n', {}, "line 151: a quote is unclosed"),
        ("g.csv", MANY + '"a,r,b\n"b",s,c\n', {}, "line 151: a quote is unclosed"),
        ("g.csv", MANY + '"a,r,b\nb,s,c\n', {"skip_bad_rows": True}, "line 151: a quote is unclosed"),
        ("g.csv", MANY + 'a,r,"b\n' + MANY * 2000, {}, "line 151: a quote is unclosed"),
        ("g.csv", MANY + '"Weird Al" Yankovic,r,b\n', {}, "line 151: .*text follows a closing quote"),
        ("g.csv", MANY + 'a,r,"b" \n', {"skip_bad_rows": True}, "line 151: .*text follows a closing quote"),
        ("g.tsv", "# left\tlink\tright\na\tr\tb\n", {}, "line 1: .*comment"),
        ("g.tsv", '"head"\t"relation"\t"tail"\na\tr\tb\n', {}, "line 1: .*reads like column names"),
        ("g.tsv", 'a\tr\tb\n"x\ty"\tr\tb\n', {}, "line 2: expected 3 fields.*format='csv'"),
        ("g.csv", "0,1,2\na,r,b\nc,r,d\n", {}, "line 1: .*header=True"),
        ("g.csv", "drug,effect,disease\na,r,b\ndrug,effect,disease\n" + MANY, {}, "line 1: .*header=True"),
        ("g.tsv", "a\tr\tb\n" * 200 + "a\tr\tb\0\n", {}, "line 201: found a NUL"),
        ("g.csv", MANY + 'a, "r", "b"\n', {}, "line 151: .*a space comes before"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_refusals_name_the_file_and_the_cause(load, name, content, options, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, content, **options)


def test_ragged_rows_are_not_advised_to_be_skipped(load):
    content = "a\tr\tb\n" * 20 + "a\tr\tb\tsince\t1999\n" * 8
    with pytest.raises(ValueError, match=r"line 21: .*8 of 28 rows.*ragged=True$"):
        load("g.tsv", content)
    assert len(labelled(load("g.tsv", content, ragged=True))) == 28
    with pytest.raises(ValueError, match="line 29: expected 3 fields, found 2"):
        load("g.tsv", content + "a\tr\n", ragged=True)


def test_neo4j_id_spaces_keep_entities_apart(write, load):
    nodes = write({"n/cooks.csv": "id:ID(Cook),:LABEL\n1,Person\n", "n/dishes.csv": ":ID(Dish),:LABEL\n1,Food\n"})
    dataset = load("g.csv", ":START_ID(Cook),:END_ID(Dish),:TYPE\n1,1,MAKES\n", entity_types=nodes / "n")
    assert labelled(dataset) == [("Cook:1", "MAKES", "Dish:1")]
    assert dataset.type_offsets == {"Food": 0, "Person": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("g.tsv", "a\tb\nb\tc\n", {}),
        ("g.csv", "a;b\nb;c\n", {}),
        ("g.csv", "Target,Source\nb,a\nc,b\n", {}),
        ("g.csv", "cook,dish\na,b\nb,c\n", {"header": True}),
        ("g.csv", "source,target,weight\na,b,1\nb,c,2\n", {"columns": ("source", "target")}),
        (
            "g.txt",
            "# A graph\n# From To\na b\nb  c\n",
            {"header": 2, "delimiter": "whitespace", "columns": (0, 1), "ragged": True},
        ),
        ("g.jsonl", '{"from": "a", "to": "b"}\n{"from": "b", "to": "c"}', {}),
    ],
)
def test_an_edge_list_has_one_relation(load, name, content, options):
    assert labelled(load(name, content, **options)) == [("a", "edge", "b"), ("b", "edge", "c")]


def test_pairs_beside_triples_are_no_edge_list(write):
    with pytest.raises(ValueError, match=r"test\.tsv': found just two columns, but .*train\.tsv' has triples"):
        KGDataset.read(write({"train.tsv": "a\tr\tb\n", "test.tsv": "a\tr\n"}))


def test_header_false_keeps_a_triple_that_looks_like_one(load):
    assert labelled(load("g.csv", "head,relation,tail\n", header=False)) == [("head", "relation", "tail")]
    assert len(labelled(load("g.csv", "x,y,z\n" + MANY, header=False))) == 151


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        "a,r,b\nc,s,d\n",
        "a,r,b\nc,s,d\nd,s,e\n",
        "h,r,t\n",
        "dog,type,object\ncat,type,object\n",
        "Q1,P1,Q2\nQ3,P2,Q4\nQ4,P2,Q5\n",
        "ex:a,ex:r,ex:b\nex:c,ex:s,ex:d\nex:d,ex:s,ex:e\n",
        "alice,knows,bob\n" + MANY + "carol,knows,dave\n",
    ],
)
def test_a_lonely_first_row_that_looks_like_the_others_is_a_triple(load, content):
    assert len(labelled(load("g.csv", content))) == content.count("\n")


def test_other_files_show_that_a_first_row_is_a_triple(write):
    folder = write({"train.csv": MANY + "al,knows,bo\n", "test.csv": "cy,knows,di\ne1,r1,e2\ne2,r1,e3\n"})
    assert labelled(KGDataset.read(folder), "test")[0] == ("cy", "knows", "di")


def test_the_header_that_pandas_gives_unnamed_columns_is_refused_among_integers(load):
    with pytest.raises(ValueError, match=r"line 1: .*pandas.*header=False"):
        load("g.csv", "0,1,2\n2,0,1\n1,1,0\n", integers="ids")


def test_a_test_split_may_start_with_new_labels(write):
    folder = write({"train.csv": MANY, "test.csv": "xavier,quits,yoga\ne1,r1,e3\n"})
    assert labelled(KGDataset.read(folder), "test")[0] == ("xavier", "quits", "yoga")


@pytest.mark.parametrize("content", ["a,r,b,\nb,r,c,\nc,r,d\n", "a,r,b\nb,r,c,,\nc,r,d\n"])
def test_only_some_rows_may_have_trailing_separators(load, content):
    for name, text in [("g.csv", content), ("g.tsv", content.replace(",", "\t"))]:
        assert labelled(load(name, text)) == [("a", "r", "b"), ("b", "r", "c"), ("c", "r", "d")]
    assert len(labelled(load("bad.csv", content + "x,y\nw,x,y,z,\n", skip_bad_rows=True))) == 3


def test_no_file_that_is_named_like_a_split_is_passed_over(write):
    folder = write({"train_1.tsv": "a\tr\tb\n", "train.part2.tsv": "b\tr\tc\n", "valid.tsv.txt": "a\tr\tc\n"})
    assert {split: len(triples) for split, triples in KGDataset.read(folder).triples.items()} == {
        "train": 2,
        "valid": 1,
    }


def test_a_quote_inside_a_csv_field_is_kept(load):
    assert labelled(load("g.csv", MANY + 'a 9" nail,r,"b"\n'))[-1] == ('a 9" nail', "r", "b")


@pytest.mark.parametrize("above", ["", MANY, '"head ","relation"," tail"\n'], ids=["top", "further down", "header"])
def test_padding_is_kept_only_inside_quotes(load, above):
    dataset = load("g.csv", above + '" a", r ,"b\t"\n" ",""," "\na ,r,"b"\n')
    assert labelled(dataset)[-2:] == [(" a", "r", "b\t"), ("a", "r", "b")]
    assert len(dataset.triples["train"]) == (152 if above is MANY else 2)


def test_limits_of_a_label_and_a_line(load):
    longest = "é" * (MAX_LABEL_BYTES // 2)
    assert labelled(load("g.tsv", f"a\tr\tb\na\tr\t{longest}\n"))[1][2] == longest
    with pytest.raises(ValueError, match="line 2: the tail is longer than the limit of 1 MiB") as caught:
        load("g.tsv", f"a\tr\tb\na\tr\t{longest}x\n")
    assert len(str(caught.value)) < 500
    with pytest.raises(ValueError, match="line 201: this line is longer than the limit of 16 MiB"):
        load("g.tsv", "a\tr\tb\n" * 200 + "x" * 2 * MAX_LINE_BYTES)


@pytest.mark.parametrize("weight", ['"0.5"', "0.5"])
@pytest.mark.parametrize("header", ["", '"head"\t"relation"\t"tail"\t"weight"\n'])
def test_tsv_with_all_its_text_in_quotes_loses_them(load, header, weight):
    dataset = load("g.tsv", f'{header}"a"\t"r"\t"b ""c"""\t{weight}\n', extra={"weight": 3})
    assert (labelled(dataset), dataset.extra["train"]["weight"].tolist()) == ([("a", "r", 'b "c"')], [0.5])


def test_format_tsv_keeps_quotes_around_every_field(load):
    assert labelled(load("g.tsv", '"a"\t"r"\t"b"\n', format="tsv")) == [('"a"', '"r"', '"b"')]


def test_latin_1_on_request(load):
    assert labelled(load("g.tsv", b"caf\xe9\tr\tb\n", encoding="latin-1")) == [("café", "r", "b")]


def test_bad_rows_are_skipped_and_counted_on_request(load, tmp_path):
    dataset = load("g.tsv", "title\na\tr\tb\n\n\t\t\na\tx\tr\tc\n\tr\tb\nb\ts\tc\n", skip_bad_rows=True)
    assert labelled(dataset) == AB
    assert dataset.skipped_rows == {str(tmp_path / "g.tsv"): 3}


def test_a_comment_that_cannot_be_a_triple_is_a_bad_row(load):
    content = "# Exported in May\na\tr\tb\nb\ts\tc\n"
    with pytest.raises(ValueError, match=r"line 1: expected 3 fields, found 1.*skip_bad_rows"):
        load("g.tsv", content)
    assert labelled(load("g.tsv", content, skip_bad_rows=True)) == AB
    with pytest.raises(ValueError, match=r"line 2: .*comment"):
        load("g.tsv", content.replace("\n", "\n# left\tlink\tright\n", 1), skip_bad_rows=True)


def test_labels_in_messages_are_inert(load):
    with pytest.raises(ValueError, match=r"\\x1b\[2J") as caught:
        load("g.tsv", "a\tr\tb\n\x1b[2J\tr\n")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("seed", range(20))
def test_reads_what_a_csv_writer_wrote(tmp_path, seed):
    rng = random.Random(seed)
    labels = ["<" + "".join(rng.choices("ab é,;\"'\n\t\\#", k=rng.randrange(6))) + ">" for _ in range(12)]
    triples = [tuple(rng.choices(labels, k=3)) for _ in range(rng.randrange(1, 300))]
    with open(tmp_path / "g.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=rng.choice(",;"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
        writer.writerows([("head", "relation", "tail")] * rng.randrange(2) + triples)
    assert labelled(KGDataset.read(tmp_path / "g.csv")) == triples


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "xlsx"}, ValueError),
        ({"columns": "hrt"}, TypeError),
        ({"columns": (0,)}, ValueError),
        ({"columns": (0, 1, -1)}, ValueError),
        ({"columns": ("x", "y", "z"), "header": False}, ValueError),
        ({"delimiter": "\\t"}, ValueError),
        ({"header": 0}, ValueError),
        ({"header": "infer"}, TypeError),
        ({"encoding": "utf-9"}, ValueError),
        ({"skip_bad_rows": "yes"}, TypeError),
        ({"id_spaces": True}, TypeError),
        ({"id_spaces": ("user", "a:b")}, ValueError),
        ({"ragged": "yes"}, TypeError),
        ({"integers": "yes"}, ValueError),
        ({"truth_column": 3}, ValueError),
        ({"truth_column": 1}, ValueError),
        ({"keep_literals": True}, ValueError),
        ({"type_columns": (3,)}, ValueError),
        ({"entity_types": 5}, TypeError),
        ({"drop_duplicates": "yes"}, TypeError),
    ],
)
def test_bad_options_are_named(load, options, error):
    with pytest.raises(error, match=next(iter(options))):
        load("g.tsv", "a\tr\tb\n", **options)
