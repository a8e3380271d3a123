from pathlib import Path

import pytest

_RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.jsonl"))


@pytest.fixture(params=_RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that each release wrote, by `samples.record`."""
    return request.param
