"""The report in a real browser, with no network."""

from miles.files import json_lines
from miles.sample import Status
from tests.support.pages import lines

MARKUP = '</script><!--<script>document.title="run"</script><img src=x onerror="document.title=1"> &amp; $data ${x} 😀'


def test_runs_are_overlaid_with_their_bottlenecks_and_differences(report, make_run):
    first, second = make_run("a/run"), make_run("b/run", steps=2, lr=0.5, **{"time/train": 32.0, "perf/own": 7})
    first.add_samples(3, [[{"response": "from a"}]])
    second.add_samples(1, [[{"response": "from b"}]])
    page = report(first, second)
    assert lines(page, "reward/mean") == [[0.1, 0.2, 0.3], [0.1, 0.2]]
    for title in ("eval/test/reward", "Length", "Entropy", "Staleness", "Log-probability gap"):
        assert len(lines(page, title)) == 2
    assert page.locator(".bottleneck code").all_inner_texts() == ["placement.mode", "placement.trainer_devices"]
    assert "took 75% of the time" in page.locator(".bottleneck").first.inner_text()
    assert page.locator("#config code:visible").all_inner_texts() == ["run.steps", "optim.lr"]

    page.get_by_text("Any other metric").click()
    page.get_by_label("Metric").select_option("perf/own")
    assert lines(page, "Any other metric") == [[7, 7]]
    page.locator("#samples").get_by_label("Run").select_option("b/run")
    assert page.locator(".response").all_inner_texts() == ["from b"]


def test_samples_and_traces_can_be_browsed(report, make_run):
    run = make_run()
    agent, lost = run.add_trace("a", [f"output {number}" for number in range(100)]), run.add_trace("b", [])
    (run.path / lost["agent"]["trace"]).unlink()
    pieces = [{"metadata": agent, "index": 0}, {"metadata": agent, "index": 0}, {"metadata": lost}]
    failed = {"status": Status.FAILED, "error": "no answer", "reward": None}
    run.add_samples(1, [[{"response": "early"}, failed]])
    run.add_samples(2, [pieces])
    run.add_samples(0, [[{"prompt": [{"role": "user", "content": "held out"}]}]], "eval/test")
    page = report(run)
    assert (page.locator(".attempt").count(), page.locator(".piece").count()) == (2, 2)
    page.get_by_text("Agent trace: 100 calls, finished, exit status 0").click()
    trace = page.locator(".agent").first.inner_text()
    assert all(text in trace for text in ("output 0", "40 more calls", "7 tokens of call 99", "output 99", "1 passed"))
    assert "is not in the run's folder" in page.locator(".agent").last.text_content()

    page.locator("#samples").get_by_label("Step").select_option("1")
    assert page.locator(".response").all_inner_texts() == ["early", "4"]
    page.get_by_label("Find").fill("FAILED")
    assert page.locator(".piece").count() == 1 and page.locator(".error").inner_text() == "no answer"
    page.get_by_label("Find").fill("")
    page.locator("#samples").get_by_label("Set").select_option("evaluation: test")
    assert page.locator(".prompt").inner_text() == "user: held out"


def test_text_stays_text(report, make_run):
    run = make_run("<b>bold<i>", steps=2, **{MARKUP: 1})
    agent = run.add_trace("a", [MARKUP], stdout=MARKUP)
    texts = dict.fromkeys(("prompt", "label", "response", "error"), MARKUP)
    run.add_samples(
        1, [[texts | {"metadata": agent, "reward_parts": {MARKUP: 1}}, {"response": "half a pair: \ud83d"}]]
    )
    page = report(run, make_run("plain", steps=2))
    assert page.locator("pre").all_text_contents().count(MARKUP) == 6
    assert page.title() == "2 runs · miles" and page.locator("img, i").count() == 0
    page.locator(".nsewdrag").first.hover()  # In the middle, at step 1.
    assert "<b>bold<i>" in page.locator(".hoverlayer .legendtext").first.text_content()


def test_a_finding_is_shown_under_its_run_as_text(report, make_run):
    records = [{"step": step, "reward/mean": step / 20} for step in range(21)]
    for step, score in ((0, 0.9), (20, 0.1)):
        records[step] |= {"eval/<img src=x>/reward": score, "eval/<img src=x>/samples": 100}
    sick, sound = make_run("sick"), make_run("sound")
    (sick.path / "metrics.jsonl").write_text(json_lines(records))
    assert not report(sound).locator("#findings").is_visible()
    text = report(sick, sound).locator("#findings").inner_text()
    assert all(each in text for each in ("sick", "held-out score falls", '"<img src=x>" went from 0.9', "data.path"))
    assert "sound" not in text


def test_a_run_that_has_no_step_yet_has_a_page(report, make_run):
    text = report(make_run(steps=0)).locator("main").inner_text()
    assert "0 of 1" in text and "No step has ended yet" in text and "No samples have been saved" in text


def test_a_change_is_marked_and_no_line_or_figure_crosses_it(report, make_run):
    run = make_run(steps=4)
    records = [run.record(step) for step in range(5)]
    for step, score in ((0, 0.25), (2, 0.5), (4, 7.5)):
        records[step]["eval/test/reward"] = score
    records[2]["baseline/test/reward"] = 7
    (run.path / "metrics.jsonl").write_text(json_lines(records))
    (run.path / "changes.jsonl").write_text(json_lines([{"step": 2, "differences": {"reward.function": MARKUP}}]))
    page = report(run)
    assert lines(page, "eval/test/reward") == [[0.25, 0.5], [7, 7.5]]
    assert page.locator("#runs b").all_inner_texts() == ["0.3 → 0.4", "7 → 7.5"]
    assert MARKUP in page.locator("#runs").inner_text() and page.locator(".shapelayer path").count()
