"""The report's samples, in a real browser."""

import shlex

import pytest

from miles.sample import Status
from tests.support.pages import assert_readable


def replies(page):
    return page.locator(".response").all_inner_texts()


def test_replies_can_be_read_at_any_width_beside_many_parts(report, make_run):
    run = make_run()
    parts = {f"a_long_name_of_part_{number}": 0.125 for number in range(8)}
    run.add_samples(1, [[{"response": "word " * 50, "reward_parts": parts, "advantage": 0.5}]])
    assert_readable(report(run))


@pytest.mark.slow
def test_back_brings_the_menus_and_what_they_show(report, make_run):
    runs = make_run("a"), make_run("b")
    for run in runs:
        for step in (1, 2):
            run.add_samples(step, [[{"response": f"{run.path.name} at {step}"}]])
    page = report(*runs)
    menus = [page.locator("#samples").get_by_label(name) for name in ("Run", "Step")]
    menus[0].select_option("b")
    menus[1].select_option("1")
    page.get_by_role("link", name="Config").click()
    page.goto("about:blank")
    page.go_back()
    assert [menu.input_value() for menu in menus] == ["b", "1"] and replies(page) == ["b at 1"]


def test_replies_are_sorted_filtered_and_marked_by_reward(report, make_run):
    run, failed = make_run(), {"response": "failed", "reward": None, "status": Status.FAILED}
    first, second = ([{"response": str(each), "reward": each} for each in group] for group in ([0.5, -1], [2, 0]))
    run.add_samples(1, [[failed, *first], second])
    page = report(run)
    assert page.locator(".reward").all_inner_texts() == ["\N{EN DASH}", "0.5", "-1 ▼", "2 ▲", "0"]
    page.get_by_label("Order").select_option("lowest reward first")
    assert replies(page) == ["-1", "0", "0.5", "2", "failed"]
    page.get_by_label("Order").select_option("highest reward first")
    page.get_by_label("up to").fill("0.5")
    assert replies(page) == ["0.5", "0", "-1"]
    page.get_by_label("Reward from").fill("0")
    assert replies(page) == ["0.5", "0"]


def test_text_in_an_attempts_standard_error_or_tests_is_found_and_shown(report, make_run):
    run = make_run()
    first = run.add_trace("a", ["x"], stderr="line\n" * 200 + "KeyError: f(x[0])\n" + "line\n" * 200)
    second = run.add_trace("b", ["x"], tests="2 FAILED")
    run.add_samples(1, [[{"metadata": first, "response": "a"}, {"metadata": second, "response": "b"}]])
    page = report(run)
    for query, reply in (("2 failed", "b"), ("f(x[0", "a")):
        page.get_by_label("Find").fill(query)
        assert replies(page) == [reply] and page.locator("mark:visible").inner_text().lower() == query
    mark, block = (page.locator(each).bounding_box() for each in ("mark", "pre:has(mark)"))
    assert block["y"] < mark["y"] < block["y"] + block["height"]


def test_an_attempt_of_several_samples_is_listed_once(report, make_run):
    run = make_run()
    agent = {"metadata": run.add_trace("a", ["x", "y"]), "index": 0, "response": "done", "loss_mask": [1, 0, 1]}
    turns = [{"index": 1, "response": "ask", "reward": 0.0}, {"index": 1, "response": "answer"}]
    run.add_samples(1, [[agent, agent, *turns]])
    page = report(run)
    assert replies(page) == ["done", "ask", "answer"] and page.locator(".reward b").all_inner_texts() == ["1", "0.5"]
    assert "4 tokens in 2 samples" in page.locator(".attempt").first.inner_text()


def test_sources_filter_and_a_rewards_notes_are_text_that_can_be_found(report, make_run):
    run, note = make_run(), "<img src=x> Too <b>curt</b>."
    maths, chat = ([{"response": str(each), "reward": each} for each in group] for group in ([0, 1], [3, 9]))
    run.add_samples(1, [maths, chat])
    sources = [{"source": name} for name in ("maths", "maths", "chat", "chat")]
    sources[2]["reward_notes"] = {"why": note}
    run.add_fields(1, sources)
    page = report(run)
    assert page.locator(".reward").all_inner_texts() == ["0 ▼", "1 ▲", "3 ▼", "9 ▲"]
    page.get_by_label("Source").select_option("chat")
    assert replies(page) == ["3", "9"] and page.locator(".source").all_inner_texts() == ["chat"]
    page.get_by_label("Find").fill("CURT")
    assert replies(page) == ["3"] and page.locator(".note").inner_text() == f"why\n{note}"
    assert not page.locator("img").count()


def test_the_page_of_a_step_names_its_run(report, make_run):
    run = make_run("my run")
    run.add_samples(2, [[{}]])
    page = report(run, options=["--step", "2"])
    assert page.title() == "my run, step 2 · miles"
    assert shlex.split(page.locator("#samples code").inner_text()) == ["miles", "report", str(run.path), "--step", "2"]
