"""RDF, which pyoxigraph parses.

An IRI's label is the IRI. A blank node's or a literal's is its N-Triples form, so that no two can collide.
"""

from __future__ import annotations

import codecs
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Tuple
from xml.parsers import expat

import pyarrow as pa

from raykg.readers.files import Entry
from raykg.readers.interface import ROLES, Piece, Skipped
from raykg.readers.options import FileOptions
from raykg.readers.selection import Selection
from raykg.readers.tables import first_bad_row, selected_table
from raykg.readers.text.blocks import LinePiece, TextSpan, with_line_feeds

Statement = Tuple[str, str, str]

_SELECTION = Selection(ROLES, {role: at for at, role in enumerate(ROLES)})
_BATCH_ROWS = 1 << 16
_UNCLOSED = re.compile("[\0- <]")
_MADE_UP_NAME = re.compile("[0-9a-f]{24,32}")  # The parser gives each `[]` 128 random bits.
_WRITTEN_NAME = re.compile(rb"(?:_:|nodeID\s*=\s*[\"'])([0-9a-f]{24,32})")
_BLOCK_BYTES = 1 << 20
_SHORT_BYTES = 1 << 16  # A shorter file is not worth loading Numba for.

# Relative IRIs are resolved against a made-up base and then made relative again, so that labels do not depend on
# where the file is. The base is deep enough to keep `<../a>` apart from `<a>`.
_SCHEME, _DEPTH = "raykg-relative:", 16
_BASE = f"{_SCHEME}//base/{'~/' * _DEPTH}"
_RESOLVED = re.compile(f"{_SCHEME}(?://base/((?:~/)*))?")


def _open_lines(file: Entry, options: FileOptions, syntax: str) -> list[Piece]:
    """The pieces of an N-Triples or N-Quads file. `syntax` is a name in `pyoxigraph.RdfFormat`."""
    _oxigraph()
    spans = TextSpan(file, options.encoding).split()
    return [RdfLines(file.path, span.n_bytes, options, _SELECTION, span, syntax) for span in spans]


def _open_document(file: Entry, options: FileOptions, syntax: str) -> list[Piece]:
    """A Turtle, TriG or RDF/XML file as one piece. `syntax` is a name in `pyoxigraph.RdfFormat`."""
    _oxigraph()
    return [RdfDocument(file.path, file.size, file, syntax, options.keep_literals)]


open_ntriples, open_nquads = (partial(_open_lines, syntax=name) for name in ("N_TRIPLES", "N_QUADS"))
open_turtle, open_trig, open_rdf_xml = (partial(_open_document, syntax=name) for name in ("TURTLE", "TRIG", "RDF_XML"))


@dataclass(frozen=True)
class RdfLines(LinePiece):
    """N-Triples or N-Quads, in which each line stands alone."""

    syntax: str

    def _parse_block(self, data: bytes) -> tuple[pa.Table, int]:
        """A kernel cuts up the lines that are exactly `<a> <b> <c> .`, without escapes. The parser gets the others."""
        if self.span.text_bytes < _SHORT_BYTES:
            rows = self._statements(with_line_feeds(data))
            return self._table(list(filter(None, rows))), rows.count(None)
        from raykg.kernels.fields import cut_lines

        gaps = [b"<", *[b"> <"] * (3 if self.syntax == "N_QUADS" else 2), b"> ."]
        cut = cut_lines(data, gaps, b"<>\\", ord(" ") + 1, False)
        lines = {at: line for at, line in cut.other_lines(data).items() if line.lstrip(b" \t")[:1] not in b"#"}
        rows = self._statements(b"\n".join(lines.values()))
        if len(lines) != len(rows):
            raise ValueError("some line is not one statement")
        others, numbers = self._table(list(filter(None, rows))), list(itertools.compress(lines, rows))
        return cut.in_order(pa.table(cut.columns[:3], ROLES), others, numbers), rows.count(None)

    def _parse_line(self, line: bytes) -> tuple[list[Statement], int]:
        rows = self._statements(line)
        return list(filter(None, rows)), rows.count(None)

    def _statements(self, data: bytes) -> list[Statement | None]:
        try:
            return _labelled(_parse(data, self.syntax), self.options.keep_literals, str)
        except SyntaxError as error:
            # The message starts with a position that is counted from the start of `data`, not of the file.
            raise ValueError(_complaint(error, self.syntax)) from None


@dataclass(frozen=True)
class RdfDocument(Piece):
    """Turtle, TriG or RDF/XML, which can only be read from the top."""

    file: Entry
    syntax: str
    keep_literals: bool

    def _tables(self, skipped: Skipped) -> Iterator[pa.Table]:
        if self.syntax == "RDF_XML" and self.file.size:
            self._check_xml()
        with self.file.open() as stream:
            block = stream.read(_BLOCK_BYTES)
            prefix, has_bom = hashlib.sha256(block).hexdigest()[:8], block.startswith(codecs.BOM_UTF8)
            written = set(_WRITTEN_NAME.findall(block))
            while more := stream.read(_BLOCK_BYTES):
                block = block[-100:] + more
                written.update(_WRITTEN_NAME.findall(block))
        numbers: dict[str, int] = {}

        def name_blank(node: Any) -> str:
            """A node without a name in the file gets one that is the same in every reading, and in no other file."""
            is_unnamed = _MADE_UP_NAME.fullmatch(node.value) and node.value.encode() not in written
            return f"_:{prefix}-{numbers.setdefault(node.value, len(numbers))}" if is_unnamed else str(node)

        with self.file.open() as stream:
            stream.read(len(codecs.BOM_UTF8) if has_bom else 0)
            quads = _parse(stream, self.syntax, _BASE)
            while True:
                try:
                    found = _labelled(itertools.islice(quads, _BATCH_ROWS), self.keep_literals, name_blank)
                except SyntaxError as error:
                    raise self.file.error(_complaint(error, self.syntax), error.lineno) from None
                if not found:
                    return
                if len(rows := list(filter(None, found))) < len(found):
                    skipped.literals[self.name] += len(found) - len(rows)
                table = selected_table(_SELECTION, [_relative([row[at] for row in rows]) for at in range(3)])
                if bad := first_bad_row(table):
                    raise self.file.error(bad[1])
                yield table

    def _check_xml(self) -> None:
        """pyoxigraph takes a file that was cut short for a whole one."""
        try:
            with self.file.open() as stream:
                expat.ParserCreate().ParseFile(stream)
        except expat.ExpatError as error:
            raise self.file.error(f"this is not XML ({expat.ErrorString(error.code)})", error.lineno) from None


def _parse(source: Any, syntax: str, base: str | None = None) -> Iterator[Any]:
    # A strict parser refuses IRIs that the grammar allows and that real dumps have, such as one with two `#`.
    yield from _oxigraph().parse(source, getattr(_oxigraph().RdfFormat, syntax), base_iri=base, lenient=True)


def _relative(labels: list[str]) -> list[str]:
    """The labels without the made-up base. The document's own IRI is `<>`."""

    def way_from_base(found: re.Match[str]) -> str:
        if found[1] is None:  # It names another host.
            return ""
        return "../" * (_DEPTH - found[1].count("/")) if found[1] else "/"

    return [(_RESOLVED.sub(way_from_base, label) or "<>") if _SCHEME in label else label for label in labels]


def _labelled(quads: Iterable[Any], keep_literals: bool, name_blank: Callable[[Any], str]) -> list[Statement | None]:
    """The triples as labels, without the graphs that they are in. One that is left out for its literal is None."""
    rdf = _oxigraph()
    rows: list[Statement | None] = []

    def label(term: Any) -> str:
        if type(term) is rdf.Triple:
            raise SyntaxError("a triple inside a triple has no label")
        return name_blank(term) if type(term) is rdf.BlankNode else str(term)

    for quad in quads:
        head, tail = quad.subject, quad.object
        if type(tail) is rdf.Literal and not keep_literals:
            rows.append(None)
        else:
            head = head.value if type(head) is rdf.NamedNode else label(head)
            rows.append((head, quad.predicate.value, tail.value if type(tail) is rdf.NamedNode else label(tail)))
    iris = (row[:2] if keep_literals and row[2].startswith('"') else row for row in rows if row)
    if _UNCLOSED.search("".join(map("".join, iris))):
        raise SyntaxError("an IRI has a space or a '<' in it")
    return rows


def _complaint(error: SyntaxError, syntax: str) -> str:
    reason = re.sub("^Parser error [^:]*: ", "", error.msg)
    return f"this is not {getattr(_oxigraph().RdfFormat, syntax).name} ({reason!r})"


def _oxigraph() -> ModuleType:
    try:
        import pyoxigraph
    except ImportError as error:
        raise ImportError("reading RDF needs pyoxigraph: pip install 'raykg[rdf]'") from error
    return pyoxigraph
