import pytest

import maskgrad as mg


@pytest.fixture
def read(tmp_path):
    """Write text or bytes to a file, and read it as connections."""

    def write_and_read(content, name="edges.csv", **arguments):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return mg.Connections.read(path, **arguments)

    return write_and_read
