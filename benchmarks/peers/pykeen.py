"""The parts of PyKEEN that raykg is compared with. Import PyKEEN through this module only."""

from __future__ import annotations

import os
import tempfile

# Importing PyKEEN makes folders for its downloads, by default in the user's home.
with tempfile.TemporaryDirectory() as _folder:
    os.environ["PYSTOW_HOME"] = _folder
    from pykeen.triples import TriplesFactory
    from pykeen.triples.instances import BatchedSLCWAInstances

__all__ = ["BatchedSLCWAInstances", "TriplesFactory"]
