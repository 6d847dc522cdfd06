import pytest

from raykg import KGDataset
from raykg.readers import interface
from raykg.readers.text import blocks


@pytest.fixture
def write(tmp_path):
    """Writes files, given as text or bytes by name, and returns their folder."""

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path

    return write


@pytest.fixture
def load(write):
    return lambda name, content, **options: KGDataset.read(write({name: content}) / name, **options)


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Gives a small file the boundaries of a big one."""
    monkeypatch.setattr(interface, "PIECE_BYTES", 100)
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 37)
