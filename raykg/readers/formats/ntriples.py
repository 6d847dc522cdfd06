"""N-Triples. An IRI's label is the IRI; a blank node's or a literal's is its N-Triples form, so none can collide."""

from __future__ import annotations

from types import ModuleType

from raykg.readers.files import Entry
from raykg.readers.interface import Piece
from raykg.readers.options import Options
from raykg.readers.text.blocks import TextSpan
from raykg.readers.text.lines import LinePiece


def open_ntriples(file: Entry, options: Options) -> list[Piece]:
    _oxigraph()
    return [NTriples(file.path, span.n_bytes, span, options) for span in TextSpan(file, options.encoding).split()]


class NTriples(LinePiece):
    def _parse_line(self, line: bytes) -> tuple[list[tuple[str, str, str]], int]:
        rdf = _oxigraph()
        rows, n_literals = [], 0
        try:
            for quad in rdf.parse(line, rdf.RdfFormat.N_TRIPLES):
                head, tail = quad.subject, quad.object
                if type(tail) is rdf.Literal and not self.options.keep_literals:
                    n_literals += 1
                elif rdf.Triple in (type(head), type(tail)):
                    raise ValueError("a triple inside a triple has no label")
                else:
                    head = head.value if type(head) is rdf.NamedNode else str(head)
                    tail = tail.value if type(tail) is rdf.NamedNode else str(tail)
                    rows.append((head, quad.predicate.value, tail))
        except SyntaxError as error:
            # The message starts with a position that is counted from the start of `line`, not of the file.
            raise ValueError(f"this is not N-Triples ({error.msg.partition(': ')[2]!r})") from None
        return rows, n_literals


def _oxigraph() -> ModuleType:
    try:
        import pyoxigraph
    except ImportError as error:
        raise ImportError("reading N-Triples needs pyoxigraph: pip install 'raykg[rdf]'") from error
    return pyoxigraph
