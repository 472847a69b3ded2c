from itertools import count

import pytest

from convforge_engine.data.ingest import ingest
from convforge_engine.data.members import Member
from convforge_engine.data.stored import load


@pytest.fixture
def upload(tmp_path):
    """Ingests {name: content}, and gives the summary and the dataset."""
    numbers = count()

    def run(files, **options):
        number = next(numbers)
        parts = tmp_path / f"parts-{number}"
        parts.write_bytes(b"".join(files.values()))
        members, offset = [], 0
        for name, content in files.items():
            members.append(Member(name, parts, offset, len(content)))
            offset += len(content)
        folder = tmp_path / f"dataset-{number}"
        return ingest(members, folder, **options), load(folder)

    return run
