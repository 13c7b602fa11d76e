import html
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from saved import NAME, save_evaluation, words

from ctrlkit.evaluation.compare.document import Cell, Grid, to_markdown
from ctrlkit.evaluation.compare.report import compare
from ctrlkit.evaluation.intervals import difference, hits, rate_interval
from ctrlkit.evaluation.report import Report

MARKUP = "<img src=x onerror=\"document.title='run'\"> | **a** `b` [c](d) &amp; $\\frac$ _é😀_"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def answers(*errors, target=100):
    return [(f"q{i}", target, None if e is None else words(target + e)) for i, e in enumerate(errors)]


def row(printed, start):
    return next(line for line in printed.splitlines() if line.startswith(f"| {start} |")).split(" | ")[2:]


def test_the_papers_tables(cli, tmp_path):
    for name, errors in {
        "prompt-1": (50, 50, 50, 50),
        "prompt-3": (0, 9, 30, 30),
        "best": (0, 9, 9, 30),
    }.items():
        save_evaluation(tmp_path / "runs/base" / name, answers(*errors), method="untuned", baseline=name)
    save_evaluation(tmp_path / "runs/cie/val", answers(0, 0, 5, None))
    save_evaluation(tmp_path / "runs/cie/ruler", answers(0, 10, -10, 21, target=80), ruler_set=NAME)
    arguments = ("compare", tmp_path / "runs", "--output", tmp_path / "out")
    _, accuracy, ruler, baselines, text = cli(*arguments).stdout.split("\n## ")
    assert row(accuracy, "untuned, prompt-3")[0] == "25.0<br>4.6 to 69.9"
    assert row(accuracy, "cie")[:2] == [
        "**50.0**<br>15.0 to 85.0<br>↑ 25.0 ± 49.0",
        "**75.0**<br>30.1 to 95.4<br>↑ 50.0 ± 56.6",
    ]
    assert "best" not in accuracy and row(baselines, "untuned, best")[2].startswith("**75.0**")
    assert [cell[:4] for cell in row(ruler, "cie")[:2]] == ["50.0", "75.0"]
    assert row(text, "cie")[:2] == ["4", "1"]
    assert "](report-boxes-1.png)" in (tmp_path / "out/report.md").read_text()
    assert (tmp_path / "out/report-boxes-1.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cli(*arguments, fails=True).stderr


def test_runs_on_other_targets_never_share_a_column(tmp_path, caplog):
    first = save_evaluation(tmp_path / "a", answers(0, 0))
    second = save_evaluation(tmp_path / "b", answers(0, 0, target=50), method="feedback")
    printed = str(compare([first, second]))
    assert row(printed, "feedback")[:3] == ["-"] * 3 and "↑" not in printed and "val #2" in caplog.text


def test_checkpoints_of_one_method_are_told_apart_and_any_row_can_be_the_reference(tmp_path):
    folders = [
        save_evaluation(tmp_path / name, answers(error, 0), checkpoint=f"runs/{name}")
        for name, error in {"small": 50, "large": 0}.items()
    ]
    assert "↓ 50.0" in row(str(compare(folders, against="cie (large)")), "cie (small)")[0]


def test_the_box_plots_are_of_the_set_that_repeats_its_prompts(tmp_path):
    save_evaluation(tmp_path / "a", answers(0, 1))
    save_evaluation(tmp_path / "b", answers(0, 1) + answers(0, 1, target=50), data="range.jsonl")
    _, _, heading, _ = compare([tmp_path], samples=0).details
    assert heading.text == f"range: {NAME}"


def test_bad_input(cli, tmp_path):
    first, second = (save_evaluation(tmp_path / name, answers(0, 1)) for name in "ab")

    def error(*arguments):
        return cli("compare", *arguments, "--output", tmp_path / "out", fails=True).stderr

    assert "LABEL=DIR" in error(first, second)
    assert "no evaluation in" in error(first, tmp_path / "typo")
    assert "Choose from: old; new" in error(f"old={first}", f"new={second}", "--against", "cie")
    (first / "samples.jsonl").write_text((first / "samples.jsonl").read_text().splitlines()[0])
    assert "1 of 2 answers" in error(first)
    for damage in ("{", "[]", '{"other": 1}'):
        (second / "summary.json").write_text(damage)
        assert "Can't read an evaluation" in error(second)
    assert not (tmp_path / "out").exists()


def test_the_rates_are_those_of_the_evaluation(tmp_path):
    rng = random.Random(0)
    asked = [
        (f"q{i}", t, words(max(0, t + rng.randint(-22, 22)))) for i, t in enumerate([10, 30, 50, 80] * 40)
    ]
    report = Report.read(save_evaluation(tmp_path / "a", asked, ruler_set=NAME))
    found = {key: rate_interval(scores)[0] for key, scores in hits(report, NAME).items()}
    assert len(found) == 7
    assert found == pytest.approx({key: report.summary["attributes"][NAME][key].value for key in found})


def test_repeating_a_prompt_does_not_narrow_its_interval():
    once = [(f"q{i}", i < 8) for i in range(20)]
    assert rate_interval(once * 10) == pytest.approx(rate_interval(once))
    assert rate_interval(once) == pytest.approx((0.4, 0.2188, 0.6134), abs=1e-4)
    assert rate_interval([("q", 0), ("r", 0)] * 9)[2] == pytest.approx(0.6576, abs=1e-4)
    assert difference(once, once).stderr == 0


@settings(derandomize=True, deadline=None)
@given(st.text("ab1 _*`~|\\<>&;[]()!#$-.:\n", min_size=1))
def test_text_stays_text_in_markdown(text):
    text = f"x{text}x"
    rendered = MARKDOWN.render(to_markdown([text, Grid(["head"], {}, [[Cell(text)]])]))
    literal = html.escape(text).replace("\n", "<br>")
    assert f"<p>{literal}</p>" in rendered and f"<td>{literal}</td>" in rendered


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_page_stands_alone_and_shows_text_as_text(tmp_path):
    from playwright.sync_api import sync_playwright

    compare([(MARKUP, save_evaluation(tmp_path / "a", [(MARKUP, 5, MARKUP)]))], output=tmp_path / "out")
    alone = (tmp_path / "out/report.html").rename(tmp_path / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page, fetched = browser.new_page(viewport={"width": 400, "height": 800}, offline=True), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(alone.as_uri())
        assert page.title() == "Comparison" and page.locator(".prose td").last.inner_text() == MARKUP
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert [url for url in fetched if not url.startswith("data:")] == [alone.as_uri()]
