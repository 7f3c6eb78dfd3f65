"""Each notebook runs, and the values that it computes support its conclusion."""

import json
import re

import numpy as np
import pytest

from tests.research.running import FOLDER, NAMES, WIDGET, read, run, serving


@pytest.mark.parametrize("name", NAMES)
def test_it_is_committed_small_with_its_outputs_and_nothing_local(name):
    cells = [cell for cell in read(name).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert all(cell.execution_count for cell in cells)
    assert all(output.output_type != "error" for output in outputs)
    assert all(WIDGET not in output.get("data", {}) for output in outputs)
    assert [output["data"].pop("image/png") for output in outputs if "image/png" in output.get("data", {})]
    assert not re.findall(r"(?<![\w<+])/(?:home|Users|root|tmp|var|work|opt|usr)/\S*", json.dumps(outputs))
    assert (FOLDER / f"{name}.ipynb").stat().st_size < 400_000


@pytest.mark.parametrize("name", NAMES)
def test_it_is_listed_uses_only_public_names_and_links_to_what_exists(name):
    assert f"(notebooks/{name}.ipynb)" in (FOLDER.parent / "README.md").read_text()
    source = "\n".join(cell.source for cell in read(name).cells)
    assert not re.findall(r"exo_jupyter\.\w+|\._\w+", source)
    for file in re.findall(r"\]\((?!https:)([^)#]+)", source):
        assert (FOLDER / file).exists()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("notebooks")) as environment:
        yield environment


def shown(notebook, cell_id):
    (cell,) = (cell for cell in notebook.cells if cell.id == cell_id)
    return "".join(output.get("text") or output.data["text/plain"] for output in cell.outputs)


@pytest.mark.slow
@pytest.mark.timeout(900)  # a model may have to be downloaded
class TestFindings:
    def test_the_quickstart_chats_inspects_and_keeps_its_model_over_a_restart(self, environment):
        notebook = read("quickstart")
        (trace,) = (cell for cell in notebook.cells if cell.id == "trace")
        trace.source += "\nassert paris[:26].max() < 0.05 < 0.9 < paris[27], paris"  # the restart loses it
        assert run(notebook, environment, "len(model.ranks)") == 2
        assert "scatter" in shown(notebook, "ask")
        assert re.search(r"Why is the sky blue.*Summarize that.*blue", shown(notebook, "chat"), re.DOTALL)
        assert "SmolLM2-360M-Instruct" in shown(notebook, "inspector")
        assert "red" in shown(notebook, "stream")
        assert "already loaded" in shown(notebook, "after-restart")
        assert "light" in shown(notebook, "ask-again")

    @pytest.mark.exhaustive
    def test_an_answer_outlives_a_killed_rank(self, environment):
        notebook = read("several-machines")
        healthy, fits, before, after, tokens, again, status = run(
            notebook,
            environment,
            "[checks.ok, plan.fits, [each.pid for each in before], [each.pid for each in after],"
            " undisturbed.tokens, disturbed.tokens, model.status]",
        )
        assert (healthy, fits, status) == (True, True, "stopped")
        assert len({*before, *after}) == 4
        assert "RestartWarning" in shown(notebook, "kill")
        assert len(tokens) > 40
        assert again == tokens

    @pytest.mark.exhaustive
    def test_the_induction_heads_are_those_of_the_literature(self, environment):
        top, scores, lens, loss = run(
            read("induction-heads"), environment, "[ranked[:5], scores, accuracy, summary.values]"
        )
        assert sorted(top) == [[5, 1], [5, 5], [6, 9], [7, 2], [7, 10]]
        sixth, fifth = np.sort(scores, axis=None)[-6:-4]
        assert sixth < 0.6 < 0.8 < fifth
        assert max(lens[:7]) < 0.1 < 0.5 < lens[7] < 0.95 < lens[-1]
        (_, intact), (_, without_five), (first_copy, without_all), *controls = loss
        assert intact < 0.3
        assert without_five > 5
        assert without_all > 0.9 * first_copy
        assert all(second_copy < 1.2 for _, second_copy in controls)

    @pytest.mark.exhaustive
    def test_patching_finds_the_name_movers(self, environment):
        differences, residual, total, direct, attributed = run(
            read("indirect-objects"),
            environment,
            "[differences.values, residual.values, dict(effects.total), dict(effects.direct.dropna()),"
            " dict(effects.attributed)]",
        )
        assert all(corrupted < -2 < 2 < clean for clean, corrupted in differences)
        at_name, at_end = np.transpose(residual)[[0, -1]]
        assert min(*at_name[:7], *at_end[8:]) > 0.8
        assert max(*at_name[8:], *at_end[:7]) < 0.2
        by_direct = sorted(direct, key=direct.get)
        assert (by_direct[:2], by_direct[-3:]) == (["10.7", "11.10"], ["10.0", "9.6", "9.9"])
        middle = sorted((head for head in total if head.startswith(("7.", "8."))), key=total.get)
        assert set(middle[-4:]) == {"7.3", "7.9", "8.6", "8.10"}
        assert abs(total["9.6"]) < 0.1 < total["5.5"]
        by_attributed = sorted(attributed, key=attributed.get)
        assert (by_attributed[:2], by_attributed[-3:]) == (by_direct[:2], by_direct[-3:])
        assert {head: attributed[head] for head in direct} == pytest.approx(direct, abs=0.1)

    @pytest.mark.exhaustive
    def test_a_gradient_stands_in_for_patching_a_head_but_not_an_early_residual(self, environment):
        (patched, estimated), found, (at_name, at_end), slopes = run(
            read("attribution-patching"),
            environment,
            "[effects.values.T, len(found), [table.values.T for table in residual.values()],"
            " pd.DataFrame(slopes).values.T]",
        )
        assert np.corrcoef(patched, estimated)[0, 1] > 0.95
        assert found >= 9
        assert 0.05 < np.abs(np.subtract(patched, estimated)).max() < 0.15
        assert max(at_name[1][:4]) < 0.2 < 0.9 < min(at_name[0][:4])
        assert at_end[1] == pytest.approx(at_end[0], abs=0.35)
        assert min(at_end[0][8:]) > 0.9
        tangent, near, whole = np.transpose(slopes)
        assert near == pytest.approx(tangent, abs=0.02)
        assert whole[0] > 4 * tangent[0] > 0

    @pytest.mark.exhaustive
    def test_a_probe_reads_a_number_before_an_edit_of_it_changes_the_verb(self, environment):
        (fitted, held_out), (control_fitted, control), intact, (along, at_random) = run(
            read("probes"), environment, "[number.values.T, control.values.T, intact, edited.values.T]"
        )
        embedding, *by_layer = held_out
        assert embedding == pytest.approx(0.5, abs=0.1)
        assert max(by_layer[:5]) < 0.85 < 0.9 < min(by_layer[6:])
        assert min(*fitted[1:], control_fitted[-1]) > 0.85
        assert control == pytest.approx([0.5] * 13, abs=0.1)
        assert min(intact, *at_random, *along[:7]) > 0.9
        assert max(along[8:]) < 0.8
        assert along[-1] < 0.45

    @pytest.mark.exhaustive
    def test_an_autoencoders_features_can_be_read_and_steered_with(self, environment):
        # The texts are sampled, so these bounds allow for other texts altogether.
        explained, activity, topics, story, gains = run(
            read("sparse-autoencoder"),
            environment,
            "[explained.values, activity.values, about.topic.iloc[examples.rows].tolist(),"
            " strengths[['law', 'cooking']].values.T, gains.values]",
        )
        (fitted, _), (held_out, components) = explained
        assert components + 0.15 < held_out < fitted
        own = np.eye(6, dtype=bool)
        assert np.array(activity)[~own].max() < 0.2 < np.median(np.diagonal(activity))
        assert topics == ["cooking"] * 6
        law, cooking = story
        in_court, in_kitchen = slice(7), slice(12, 24)
        assert sum(law[in_court]) > sum(law[in_kitchen])
        assert sum(cooking[in_kitchen]) > sum(cooking[in_court])
        assert np.array(gains)[~own].max() < 1.5 < np.diagonal(gains).min()

    @pytest.mark.exhaustive
    def test_each_kind_of_text_has_its_experts_and_misses_them_most(self, environment):
        usual, (by_text, by_comma), damage, lost = run(
            read("experts"), environment, "[usual, accuracy.values.T, damage.values, lost.values]"
        )
        assert np.sum(usual, axis=-1) == pytest.approx(np.full((4, 24), 8))
        assert (np.min(usual, axis=0) > 0.9).sum() >= 3
        assert np.mean(by_text) > 0.9
        assert by_comma[0] < 0.55 < 0.8 < min(by_comma[-2:])
        assert np.argmax(damage, axis=1).tolist() == np.argmax(lost, axis=1).tolist() == [0, 1, 2, 3]
        prose, code, arithmetic, german = np.diagonal(damage)
        assert 0.2 < prose < min(code, arithmetic) <= max(code, arithmetic) < 2 < german

    @pytest.mark.exhaustive
    def test_a_window_needs_the_first_token_and_snapkv_keeps_a_code_word(self, environment):
        received, table, single, kept, recalled, by_head, streamed = run(
            read("attention-sinks"),
            environment,
            "[received[:, 0], table.to_dict('list'), single.values, kept, dict(recalled), held.sum(axis=-1),"
            " {policy: cache.positions for policy, cache in caches.items()}]",
        )
        assert np.mean(received[12:]) > 0.4
        window, full = np.array(table.pop("recent")), table.pop("full")[0]
        others = np.array(list(table.values()))  # [policy, budget]
        assert window.min() > full + 1
        assert full < others.min() < others.max() < window.min() - 0.5
        assert np.ptp(others, axis=0).max() < 0.15
        intact, without_first, *without_another = single
        assert without_first > intact + 0.3
        assert without_another == pytest.approx([intact] * 3, abs=0.1)
        assert [policy for policy, positions in kept.items() if 0 not in positions] == ["recent"]
        assert (recalled.pop("full"), recalled.pop("snapkv")) == (8, 8)
        assert recalled.pop("attention") <= 4
        assert set(recalled.values()) == {0}
        assert by_head == [[64] * 3] * 30
        assert streamed == {"recent": [*range(96, 128)], "sinks": [*range(4), *range(100, 128)]}

    @pytest.mark.exhaustive
    def test_a_contrast_vector_steers_and_random_ones_do_not(self, environment):
        answers, mood, loss, controls = run(
            read("steering"),
            environment,
            "[list(answers.values()), steered.mood.values, steered.loss.values,"
            " [control.mood.values for control in controls]]",
        )
        broken, gloomy, plain, glad = answers
        assert len(set(broken.split())) < 5
        assert re.search("disaster|terrible|worst|failure", gloomy)
        assert re.search("delight|exquisite|wonderful", glad)
        assert plain not in (gloomy, glad)
        gentle = slice(1, -1)  # the scales from -1 to 1
        assert mood[gentle] == sorted(mood[gentle])
        assert np.ptp(mood[gentle]) > 10
        assert mood[-1] < mood[-2]
        assert all(np.ptp(control[gentle]) < 2.5 for control in controls)
        assert max(loss[gentle]) < loss[3] + 0.3

    @pytest.mark.exhaustive
    def test_a_second_number_distracts_the_model(self, environment):
        counts, items_right, reused = run(
            read("batch-experiment"),
            environment,
            "[counts.values, (table.read_item == table['item']).sum(), table.reused.mean()]",
        )
        plain, *distracted = counts  # each has the right answers, the other number, and neither
        assert plain == [12, 0, 0]
        assert all(right < other and not neither for right, other, neither in distracted)
        assert items_right == 60
        assert reused > 0.75
