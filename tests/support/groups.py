"""A plugin that keeps each file's tests on one worker, and all the browser's, which share a server."""

import pytest

# Started last, one of these would run on alone long after the other worker had finished.
_LONG = ("browser", "research", "test_packaging", "multi_host", "cluster", "server")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        folder = item.path.parent.name
        if folder == "reference":  # they share nothing, and the sweep is long
            continue
        item.add_marker(
            pytest.mark.xdist_group(folder if folder == "browser" else f"{folder}-{item.path.stem}")
        )
    items.sort(key=_place)


def _place(item):
    names = (item.nodeid.split("/")[1], item.path.stem)
    return next((place for place, name in enumerate(_LONG) if name in names), len(_LONG))
