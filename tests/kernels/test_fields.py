"""Cutting lines into columns, against a regular expression."""

import re

import numpy as np
import pytest

from raykg.kernels.fields import cut_lines

SHAPES = [
    ([b"", b"\t", b"\t", b""], b"\t", False),
    ([b"", b",", b""], b',"', True),
    ([b'{"a long first key": "', b'","bcde":"', b'"}'], b'"\\', False),
]


@pytest.mark.parametrize(("gaps", "stops", "quoting"), SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_lines_fit_where_a_pattern_matches(gaps, stops, quoting, seed):
    rng = np.random.default_rng(seed)
    pieces = [b"a", "é".encode() * 15, b"b" * 31, b"c" * 32, b'""', b'"', b",", b"\t", b"\\", b"\1"]

    def field():
        text = b"".join(pieces[at] for at in rng.choice(10, rng.integers(5), p=[0.22] * 4 + [0.02] * 6))
        return b'"%s"' % text if quoting and rng.random() < 0.5 else text

    lines = [b"".join(gap + field() for gap in gaps[:-1]) + gaps[-1] for _ in range(1000)]
    lines = [line[: rng.integers(len(line) + 1)] if rng.random() < 0.1 else line for line in lines]
    data = b"".join(line + [b"\n", b"\r\n", b"\r"][rng.integers(3)] for line in lines)
    lines = data.splitlines()
    plain = rb"[^\0-\r%s]*" % re.escape(stops)
    pattern = (rb'("(?:[^\0-\r"]|"")*"|%s)' % plain if quoting else b"(%s)" % plain).join(map(re.escape, gaps))
    found = [re.fullmatch(pattern, line) for line in lines]

    cut = cut_lines(data, gaps, stops, ord("\r") + 1, quoting)
    assert cut.fits.tolist() == list(map(bool, found))
    assert cut.other_lines(data) == {at: line for at, line in enumerate(lines) if line and not found[at]}
    for at, column in enumerate(cut.columns, 1):
        texts = (match[at] for match in found if match)
        expected = [text[1:-1].replace(b'""', b'"') if quoting and text[:1] == b'"' else text for text in texts]
        assert column.view("large_binary").to_pylist() == expected
