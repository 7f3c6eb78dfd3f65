from exo_jupyter.cluster.deployment.restarts import Restarts
from exo_jupyter.protocol.errors import RankError


def test_requests_explain_any_number_of_losses_only_while_the_model_generates_in_between():
    restarts = Restarts("tiny", allowed=2)

    def losses(tokens):
        return [restarts.after_loss(RankError("It crashed."), each, is_explained=True) for each in tokens]

    assert losses(range(50)) == [None] * 50
    *survived, last = losses([50] * 11)
    assert (survived, "has failed after 2 restarts" in str(last)) == ([None] * 10, True)
