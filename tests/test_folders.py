"""No folder of the source grows too large to take in at a glance."""

from collections import Counter
from pathlib import Path

import tilewright

MOST_MODULES = 28


def test_no_folder_has_too_many_modules():
    modules = Counter(path.parent for path in Path(tilewright.__file__).parent.rglob("*.py"))
    crowded = {folder: count for folder, count in modules.items() if count > MOST_MODULES}
    assert not crowded, "divide these folders by subject"
