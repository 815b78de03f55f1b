import pytest
from PIL import Image

from benchmarks import report
from benchmarks.results import ResultStore, RunKey


def make_result(task, method, seed, score, random_score=100):
    return {
        "suite": "atari",
        "task": task,
        "arm": method,
        "seed": seed,
        "score": score,
        "random_score": random_score,
        "train_seconds": 40,
        "training_level_score": None,
        "episodes": 100,
        "cut_short": 1,
        "samples": 20,
        "device": "cpu",
        "curve": [[10, 20, score - 50], [20, 40, score]],
        "map": [[seed, 0, 0], [1, 2, 3]],
    }


@pytest.fixture
def store(tmp_path):
    store = ResultStore(tmp_path / "results")
    store.update_settings({"samples": 20})
    return store


def render_report(store):
    output = store.directory.parent / "new" / "page.md"
    report.main(["--results", str(store.directory), "--output", str(output)])
    return output.read_text(encoding="utf-8")


def test_report_matches_expected_values(store):
    for seed in range(5):
        store.add_result(make_result("ms_pacman", "bc", seed, 198 + seed))
        store.add_result(make_result("ms_pacman", "scil", seed, 298 + seed))
    page = render_report(store)
    assert "| ms_pacman | 5 | 100 | 200 (198 to 202) | 300 (298 to 302) |" in page
    assert "| bc | 0.50 (0.49 to 0.51) | 2.00 (" in page
    assert "| ms_pacman | +100%, better | 33 ± 31 |" in page
    assert "| ms_pacman | 40 / 40 | 20 / 40 |" in page
    assert "10 of 1,000 episodes" in page
    for name in ("curves", "ms_pacman"):
        assert f"(page-figures/{name}.png)" in page
        with Image.open(store.directory.parent / f"new/page-figures/{name}.png") as image:
            assert image.width > 300


def test_gain_is_undefined_when_baseline_interval_includes_random(store):
    for seed, score in enumerate([98, 101, 104]):
        store.add_result(make_result("ms_pacman", "bc", seed, score))
        store.add_result(make_result("ms_pacman", "scil", seed, 200 + seed))
    assert "| ms_pacman | undefined, better |" in render_report(store)


def test_report_omits_airl_without_runs(store):
    store.add_result(make_result("cartpole", "gail", 0, 150) | {"suite": "gail", "map": []})
    page = render_report(store)
    assert "| cartpole | 1 | 100 | 150 |" in page
    assert "AIRL" not in page


def test_report_marks_losses_and_lists_omitted_tasks(store):
    for seed in range(3):
        store.add_result(make_result("ms_pacman", "bc", seed, 300 + seed))
        store.add_result(make_result("ms_pacman", "scil", seed, 200 + seed))
        for method in ("bc", "scil"):
            store.add_result(make_result("montezuma_revenge", method, seed, 0, random_score=0))
    store.add_result(make_result("space_invaders", "scil", 0, 500))
    page = render_report(store)
    assert "| ms_pacman | -50%, worse |" in page
    assert "no method beats a random policy: montezuma_revenge." in page
    assert "not every method has run: space_invaders." in page


def test_training_times_are_grouped_by_device(store):
    store.add_result(make_result("ms_pacman", "bc", 0, 200))
    store.add_result(make_result("ms_pacman", "scil", 0, 300))
    fast = {"device": "fast", "curve": [[10, 1, 150], [20, 2, 200]]}
    store.add_result(make_result("ms_pacman", "bc", 1, 200) | fast)
    page = render_report(store)
    assert "| ms_pacman | 40 / 40 | 20 / 40 |" in page
    assert "fast" not in page


def test_vizdoom_section_has_own_methods_and_validation(store):
    store.add_result(make_result("ms_pacman", "bc", 0, 200))
    errors = {"energy": [0.9, 0.6, 0.5, 0.3], "energy_scil": [0.7, 0.3, 0.2, 0.4]}
    for method, score in [("energy", 110), ("energy_scil", 114)]:
        validation = list(zip([5, 10, 15, 20], errors[method], strict=True))
        overrides = {"suite": "vizdoom", "map": [], "validation": validation}
        store.add_result(make_result("defend_the_center", method, 0, score) | overrides)
    page = render_report(store)
    assert "| ms_pacman | 1 | 100 | 200 |" in page
    assert "| defend_the_center | +40% |" in page
    assert "| defend_the_center | energy_scil / energy | 0.200 / 0.300 | 0.50 |" in page
    assert (store.directory.parent / "new/page-figures/validation.png").exists()


def test_settings_may_gain_suite_keys_but_not_trainer_keys(store):
    old = {"samples": {"atari": 5}, "trainer": {"n_bins": 3}}
    store.update_settings(old)
    store.add_result(make_result("ms_pacman", "bc", 0, 200))
    store.update_settings(old | {"samples": {"atari": 5, "pusht": 7}})
    with pytest.raises(ValueError, match=r"\['samples', 'trainer'\]"):
        store.update_settings(
            {"samples": {"atari": 6, "pusht": 7}, "trainer": {"n_bins": 3, "temperature": 1}}
        )


def test_report_rejects_empty_directory(store, capsys):
    with pytest.raises(SystemExit):
        render_report(store)
    assert "run the matrix" in capsys.readouterr().err


def test_store_sorts_runs_and_keeps_map_of_lowest_seed(store):
    for seed in (3, 1, 2):
        store.add_result(make_result("ms_pacman", "bc", seed, 200))
    reopened = ResultStore(store.directory)
    assert [row["seed"] for row in reopened.read_rows()] == ["1", "2", "3"]
    assert reopened.read_completed_runs() == {RunKey("ms_pacman", "bc", seed) for seed in (1, 2, 3)}
    assert reopened.read_embedding_map("ms_pacman", "bc").tolist() == [[1, 0, 0], [1, 2, 3]]


def test_store_rejects_different_settings(store):
    store.add_result(make_result("ms_pacman", "bc", 0, 200))
    store.update_settings({"samples": 20})
    with pytest.raises(ValueError, match="other settings for \\['samples'\\]"):
        store.update_settings({"samples": 30})


def test_adversarial_methods_use_own_baseline(store):
    scores = {"gail": 200, "scil_gail": 260, "airl": 400, "scil_airl": 300}
    for method, score in scores.items():
        curve = [[0, 0, score - 50], [2000, 40, score]]
        store.add_result(
            make_result("catch", method, 0, score) | {"suite": "gail", "curve": curve, "map": []}
        )
    page = render_report(store)
    assert "| catch | 2.0 / 175 / 40 | 0.0 / 235 / 40 |" in page
    assert "| catch | 2.0 / 375 / 40 | never / 275 / 40 |" in page


def test_self_supervised_baseline_has_same_augmentation(store):
    means = {"none_plain": 200, "none_aug": 400, "vae_plain": 300, "vae_aug": 300}
    for seed in range(3):
        store.add_result(make_result("ms_pacman", "bc", seed, 200))
        for method, mean in means.items():
            row = make_result("ms_pacman", method, seed, mean + seed - 1)
            store.add_result(row | {"suite": "rivals", "samples": 5000, "map": []})
    page = render_report(store)
    estimate = "300 (298 to 302)"
    assert f"| vae | {estimate}, better; 40 s | {estimate}, worse; 40 s |\n" in page
    assert "3 seeds, of 5,000 samples. A random policy scores 100." in page
    assert "| Task | Seeds | Random | bc |" in page
    assert "EIRLI" not in page


def test_self_supervised_training_levels_use_training_level_baseline(store):
    for seed in range(3):
        store.add_result(make_result("ms_pacman", "bc", seed, 200))
        for method, unseen, training in [("none_plain", 200, 400), ("vae_plain", 300, 350)]:
            row = make_result("fruitbot", method, seed, unseen + seed - 1) | {
                "suite": "rivals",
                "map": [],
            }
            store.add_result(row | {"training_level_score": training + seed - 1})
    unseen, training = render_report(store).split("On the training levels:")
    assert "| vae | 300 (298 to 302), better; 40 s |" in unseen
    assert "| vae | 350 (348 to 352), worse |" in training


def test_report_includes_eirli_scores(store):
    for method, suite, scores in [("bc", "procgen", [1, 2]), ("vae_aug", "rivals", [3, 5])]:
        for seed, score in enumerate(scores):
            row = make_result("fruitbot", method, seed, score, 0)
            store.add_result(row | {"suite": suite, "training_level_score": 9})
    row = "| fruitbot | 2.25 | 13.65 | 10.88 | 1.50 |  | 4.00, vae_aug | 20 |"
    assert row in render_report(store)


def test_report_appends_ablations_from_results_directory(store):
    store.add_result(make_result("ms_pacman", "bc", 0, 200))
    (store.directory / "ablations.md").write_text("## Defaults\n\nOne run each.\n")
    assert render_report(store).endswith(".png)\n\n## Defaults\n\nOne run each.\n")
