"""The report's figures and charts, in a real browser."""

import re

from miles.files import json_lines
from tests.support.pages import assert_readable, assert_ticks_differ, chart, lines


def steps_in_view(found):
    return found.evaluate("chart => chart.layout.xaxis.range")


def test_keys_alone_give_values_and_zoom(report, make_run):
    page = report(make_run(steps=40))
    reward, readout = chart(page, "reward/mean"), page.locator(".readout").first
    whole = steps_in_view(reward)
    for _ in range(page.locator("nav a").count() + 1):
        page.keyboard.press("Tab")
    assert readout.inner_text().startswith("Step 40\n4\n")
    for key in ("Home", "ArrowRight", "ArrowRight", "PageDown", "ArrowLeft", "+", "+", "+", "+"):
        page.keyboard.press(key)
    low, high = steps_in_view(reward)
    assert readout.inner_text().startswith("Step 6\n0.6\n") and 4 < low < 6 < high < 8
    assert reward.locator(".xtick").all_text_contents() == ["5", "6", "7"]
    assert reward.evaluate("chart => chart.layout.yaxis.range[1]") < 1
    page.keyboard.press("End")
    assert 37 < steps_in_view(reward)[0] < 40 < steps_in_view(reward)[1]
    page.keyboard.press("0")
    assert [round(end, 6) for end in steps_in_view(reward)] == [round(end, 6) for end in whole]
    page.keyboard.press("Tab")
    assert not readout.inner_text() and page.locator(".readout").nth(1).inner_text().startswith("Step 0\n0.25")


def test_a_short_run_has_one_figure_for_one_evaluation_and_its_own_label_for_each_tick(report, make_run):
    run = make_run(**{"train/logprob_abs_diff": 3e-7})
    run.set_metric("train/entropy", {1: 1.19209e-7, 2: 1.1921e-7, 3: 1.19209e-7})
    page = report(run)
    assert page.locator("#runs b").all_inner_texts() == ["0.1 → 0.3", "0.25"]
    assert chart(page, "reward/mean").locator(".xtick").all_text_contents() == ["0", "1", "2", "3"]
    assert_ticks_differ(page)
    assert chart(page, "Log-probability gap").evaluate("chart => chart.layout.yaxis.range") == [0, 6e-7]


def test_a_value_that_is_not_finite_is_a_gap_and_a_mark(report, make_run):
    run = make_run(steps=6, **{"train/entropy": None})
    run.set_metric("reward/mean", {3: None, 6: float("inf")})
    page = report(run)
    reward = chart(page, "reward/mean")
    assert lines(page, "reward/mean")[0] == [0.1, 0.2, None, 0.4, 0.5] and reward.locator(".js-line").count() == 2
    assert reward.evaluate("chart => [chart.data[1].x, chart.data[1].marker.symbol]") == [[3, 6], "x"]
    assert chart(page, "Entropy").locator(".point").count() == 6
    assert page.locator("#runs b").first.inner_text() == "0.1 → NaN"


def test_a_mean_of_several_steps_names_them(report, make_run):
    run = make_run(steps=1200)
    run.set_metric("reward/mean", {11: None})
    page = report(run)
    reward = chart(page, "reward/mean")
    reward.locator(".nsewdrag").first.hover()
    text = reward.locator(".hoverlayer .legendtext").first.text_content()
    value, first, last = map(float, re.search(r"([\d.]+)mean of steps (\d+) to (\d+)", text).groups())
    assert (last - first, value) == (2, (first + last) / 20)
    assert lines(page, "reward/mean")[1][2:5] == [0.8, None, 1.1]


def test_the_bottleneck_is_the_largest_part_of_the_bar(report, make_run):
    run = make_run()
    with run.metrics.open("a") as file:
        file.write(json_lines([run.record(4) | {"time/save": 500.0}]))
    page = report(run)
    assert "switch) took 75% of the time" in page.locator(".bottleneck").inner_text()
    parts = page.locator("#time .bar span").evaluate_all("all => all.map((each) => [each.offsetWidth, each.title])")
    assert max(parts)[1] == "switch 75%" and "leaves out 8.33 min" in page.locator("#time").inner_text()


def test_a_large_sweep_is_a_table_of_keys_and_scores_with_lines_that_differ(report, make_run):
    runs = []
    for number in range(12):
        lr, seed = (1e-5, 2e-6, 1e-4)[number % 3], number // 3
        runs.append(run := make_run(f"sweep/optim.lr-{lr}_run.seed-{seed}", lr=lr, config={"run.seed": seed}))
        run.set_metric("eval/test/reward", {3: number / 20})
        run.add_samples(1, [[{}]])
    page = report(*runs)

    def column(place):
        return page.locator(f"#runs td:nth-child({place})").all_inner_texts()

    def styles():
        drawn = "chart => chart.data.filter((line) => line.name).map(({line}) => line.color + line.dash)"
        return chart(page, "reward/mean").evaluate(drawn)

    assert page.locator("#runs th").all_inner_texts()[1:5] == ["run.seed", "optim.lr", "Evaluation: test", "Reward"]
    assert column(4)[:3] == ["0.55", "0.5", "0.45"] and column(2)[:4] == ["3", "3", "3", "2"]
    assert len(set(styles())) == page.locator("#curves .key > span").count() == 5
    assert len(lines(page, "reward/mean")) == 12
    page.get_by_role("button", name="optim.lr").click()
    assert list(map(float, column(3)[::4])) == [1e-4, 1e-5, 2e-6]
    page.get_by_role("checkbox", name=runs[1].path.name).check()  # The eleventh best, which has the best one's colour.
    assert len(set(styles())) == 6
    assert page.locator(".bottleneck").count() == 1
    assert_readable(page)


def test_sources_parts_episodes_and_standard_errors_are_charted(report, make_run):
    folded = {
        "Each source": ["rollout/by/maths/response_length", "rollout/by/maths/truncated", "rollout/by/maths/samples"],
        "The reward's parts and variance": ["reward/part/format", "reward/variance/format"],
        "Turns and endings": ["rollout/turns", "rollout/tool_calls", "rollout/ended/max_turns"],
    }
    values = {name: number for number, name in enumerate(name for names in folded.values() for name in names)}
    run = make_run(steps=2, **values, **{"reward/by/maths": 0.5, "reward/by/chat": 7})
    run.set_metric("eval/test/reward", {2: 0.75})
    run.set_metric("eval/test/reward_stderr", {2: 0.04})  # The run began under a release that logged none.
    page = report(run)
    assert (lines(page, "Reward: maths"), lines(page, "Reward: chat")) == ([[0.5, 0.5]], [[7, 7]])
    assert page.locator("#runs b").last.inner_text() == "0.25 → 0.75 ± 0.04"
    assert chart(page, "Evaluation: test").locator(".yerror").count() == 1
    for title, names in folded.items():
        page.get_by_text(title).click()
        for name in names:
            drawn = page.locator("details", has_text=title).get_by_label(f"Chart of {name}")
            assert drawn.evaluate("chart => chart.data[0].y") == [values[name]] * 2


def test_a_supervised_run_shows_its_losses_and_no_reward(report, make_run):
    run = make_run(steps=0, config={"algorithm.name": "sft"})
    training = {"train/grad_norm": 1, "train/lr": 1e-5, "eval/held/loss": 1.5}
    records = [{"step": 0, "eval/held/loss": 3}, {"step": 1, "train/loss": 2} | training]
    run.metrics.write_text(json_lines(records))
    page = report(run)
    assert (lines(page, "train/loss"), lines(page, "Validation loss: held")) == ([[2]], [[3, 1.5]])
    assert page.locator("#runs b").all_inner_texts() == ["2", "3 → 1.5"]
    assert "Reward" not in page.locator("main").inner_text() and not page.locator(".empty").count()
