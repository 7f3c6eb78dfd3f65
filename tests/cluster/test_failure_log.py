from exo_jupyter.cluster.failure_log import MOST_FAILURES, FailureLog


def test_the_oldest_failures_make_way_and_messages_are_made_fit_to_send():
    failures = FailureLog()
    first, *rest = [failures.add("tiny", "load", "\udcff" * 10**5, []) for _ in range(MOST_FAILURES + 1)]
    assert ([each.id for each in failures.listed()], failures.log(first)) == (rest, None)
    assert {(each.message, each.has_log) for each in failures.listed()} == {("?" * 10_000, False)}
