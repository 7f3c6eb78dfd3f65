from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.rank.interventions import apply


def test_a_thousand_edits_of_the_prompt_are_not_even_looked_at_for_a_later_token(monkeypatch):
    edits = tuple(EditSpec("Ablate", number % 4, "residual", (number % 10, 12)) for number in range(1000))
    probes = apply.ShardProbes(Probes(edits), range(4), hook_of=None)
    assert probes.for_span(range(3, 4)).points == {("residual", 1), ("residual", 3)}
    assert probes.for_span(range(10, 12)) is None
    monkeypatch.setattr(apply.Editor, "within", None)
    assert probes.for_span(range(13, 14)) is None
