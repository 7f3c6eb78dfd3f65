import pytest

from tests.campaign.trials import Campaign, schedule


@pytest.mark.exhaustive
@pytest.mark.parametrize("transport", ["encrypted", "mpi"])
def test_a_short_seeded_campaign_leaves_no_hang_no_orphan_and_no_wrong_token(lab, tmp_path, transport):
    with lab.manager():
        campaign = Campaign(lab, tmp_path, 1, transport)
        trials = [campaign.run(*pair) for pair in schedule(6, 1, transport)]
    assert not [trial for trial in trials if trial.problem]
