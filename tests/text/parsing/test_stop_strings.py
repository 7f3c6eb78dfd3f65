from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter.text.parsing.stop_strings import StopStrings


def expected(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_the_result_does_not_depend_on_how_the_text_is_cut(pieces, stops):
    watcher, shown = StopStrings(stops), ""
    for piece in pieces:
        shown += watcher.add(piece)
        assert not watcher.held or any(stop.startswith(watcher.held) for stop in stops)
    assert (shown + watcher.flush(), watcher.stopped) == expected("".join(pieces), stops)


def test_a_partial_match_is_released_as_soon_as_it_fails():
    watcher = StopStrings(["lo wo"])
    assert [watcher.add(piece) for piece in ("Hel", "lo", " w", "ay")] == ["He", "l", "", "lo way"]
