"""The page in Chromium, used as a reader would."""

import shutil

import pytest

from tests.report.runs import report, sample_row, step_row, write_rows

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '</script><!--<script><b id="markup">bold</b><img src="missing.png"> &amp; ${1} $& "logprobs": [1, 2]'
QUESTION = [{"role": "user", "content": [{"type": "text", "text": "What is 6 times 7?"}]}]
CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 6, "b": 7}}}
EPISODE = [
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning_content": "I have a tool.", "tool_calls": [CALL]},
    {"role": "tool", "name": "multiply", "content": "42"},
    {"role": "assistant", "content": "It is 42."},
]


def write_runs(folder):
    first, second = folder / "first", folder / "<b>second"
    for run, rate in ((first, 1), (second, 2)):
        rows = [step_row(step, **{f"reward/function/{MARKUP}": rate * step, "constructor": 1}) for step in (1, 2, 3)]
        write_rows(run / "metrics.jsonl", rows)
        (run / "config.yaml").write_text(f"optim: {{lr: {rate}, eps: 0.5}}\n")
    chat = {"prompt": QUESTION, "columns": {"answer": "forty-two"}}
    write_rows(
        first / "rollouts" / "step_3.jsonl",
        [
            sample_row(0, 0.0, "I guess 40", advantage=-0.5, finish_reason="length", **chat),
            sample_row(0, 1.0, "It is 42.", advantage=0.5, messages=EPISODE, **chat),
        ],
    )
    outside = MARKUP + "\x1b\u202e\udc80😀"
    rows = [
        sample_row(1, 2.0, outside, columns={MARKUP: MARKUP}),
        sample_row(1, 2.0),
        sample_row(2, -1.0, source="code"),
    ]
    write_rows(first / "rollouts" / "step_1.jsonl", rows)
    write_rows(first / "rollouts" / "step_2.jsonl", [sample_row(3, 9.0)])
    write_rows(second / "eval_samples" / "step_0.jsonl", [sample_row(0, 0.25, set="math", **chat)])
    return first, second


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    folder = tmp_path_factory.mktemp("report")
    report(*write_runs(folder), "--html", folder / "page.html", "--steps", "0,1,3")
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 1300, "height": 800}, offline=True)
        page.set_default_timeout(90_000)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto((folder / "page.html").as_uri())
        yield page, requests, errors
        browser.close()


@pytest.fixture
def page(opened):
    page, requests, errors = opened
    yield page
    assert not errors
    assert len(requests) == 1
    assert not page.locator("#markup, img, b:text-is('second')").count()


def test_curves_times_and_keys(page):
    page.click("nav >> text=Curves")
    names = page.locator("#curve-sections figcaption").all_text_contents()
    times = ["time/step", "time/generate", "time/actor", "time/slowest/actor"]
    assert sorted(names) == sorted(["reward/mean", f"reward/function/{MARKUP}", "constructor", *times])
    page.fill("#curve-filter", "function")
    plot = page.locator("figure:visible .plot")
    expect(plot.locator(".trace")).to_have_count(2)
    assert plot.evaluate("plot => plot.data.map(trace => trace.y)") == [[1, 2, 3], [2, 4, 6]]
    page.get_by_label("first", exact=True).uncheck()
    expect(plot.locator(".trace")).to_have_count(1)
    page.get_by_label("first", exact=True).check()

    page.click("nav >> text=Time")
    expect(page.locator("#time-tab tbody tr").first.locator("th, td")).to_have_text(
        ["generate", *["2", "2", "66.7%"] * 2]
    )
    expect(page.locator("#time-tab .plot").first.get_by_text("<b>second", exact=True)).to_be_visible()

    page.click("nav >> text=Keys")
    expect(page.locator("#differing-keys tbody").locator("th, td")).to_have_text(["optim.lr", "1", "2"])
    expect(page.locator("#shared-keys tbody th")).to_have_text(["optim.eps"])


def test_a_click_on_a_curve_opens_the_group_side_by_side(page):
    page.click("nav >> text=Curves")
    page.fill("#curve-filter", "reward/mean")
    page.locator("figure:visible .trace").first.locator(".point").last.click(force=True)
    expect(page.locator("#group h2")).to_have_text("first, training, step 3, group 0")
    expect(page.locator("#prompt .text")).to_have_text(["What is 6 times 7?", "forty-two"])
    best, worst = page.locator(".answer").all()
    expect(best.locator(".text")).to_have_text(["I have a tool.", 'multiply({"a": 6, "b": 7})', "42", "It is 42."])
    for part in ("reward 1", "advantage +0.5", "accuracy 1", "3 tokens, ended by itself"):
        expect(best).to_contain_text(part)
    expect(worst).to_contain_text("cut at the limit")
    left, right = best.bounding_box(), worst.bounding_box()
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    coverage = "2 of 3 saved steps and 1 of 1 saved evaluation, with 4 of 4 groups"
    expect(page.locator("#coverage summary")).to_contain_text(coverage)

    page.click("#same-prompt")
    expect(page.locator("#group-list button")).to_contain_text(["step 3", "eval at step 0"])
    page.click("#any-prompt")


def test_samples_are_sorted_filtered_and_searched(page):
    page.click("nav >> text=Samples")
    groups, found = page.locator("#group-list button"), page.locator("#match-count")
    page.select_option("#step", "")
    page.select_option("#source", "")
    page.select_option("#sort", "term: accuracy")
    page.select_option("#order", "1")
    expect(groups).to_contain_text(["reward -1", "reward 0 to 1", "reward 0.25", "reward 2"])
    for control, value, expected in [
        ("#ending", "length", "1 sample in 1 group, with a mean reward of 0"),
        ("#source", "evaluation: math", "1 sample in 1 group, with a mean reward of 0.25"),
        ("#source", "training: code", "1 sample in 1 group, with a mean reward of -1"),
        ("#signal", "equal", "2 samples in 1 group, with a mean reward of 2"),
    ]:
        page.select_option(control, value)
        expect(found).to_have_text(expected)
        page.select_option(control, "")
    for control, value, expected in [
        ("#least-reward", "1", "3 samples in 2 groups"),
        ("#search", "FORTY-two", "3 samples in 2 groups"),
        ("#search", r"/guess \d+|multiply/", "2 samples in 1 group"),
        ("#search", "/(/", "Invalid regular expression"),
    ]:
        page.fill(control, value)
        expect(found).to_contain_text(expected)
        page.fill(control, "")
        expect(found).to_contain_text("6 samples in 4 groups")

    page.fill("#search", "${1}")
    expect(found).to_contain_text("1 sample in 1 group")
    expect(page.locator(".answer mark")).to_have_text(["${1}", "${1}"])
    assert page.locator(".answer .message .text").first.text_content() == MARKUP + r"\u001b\u202e\udc80" + "😀"
    page.fill("#search", "")
