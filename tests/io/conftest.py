import pytest

import rsjax


@pytest.fixture
def read(tmp_path):
    """Save a table's text and read it."""

    def read(content, reader=rsjax.load, **options):
        path = tmp_path / "mdp.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path, **{"horizon": 3, **options})

    return read
