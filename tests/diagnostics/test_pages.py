"""Both pages, in a real browser."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Page, sync_playwright
from torch import nn

from precisionwrap.cli import main
from precisionwrap.diagnostics.launch import report
from tests.diagnostics.harness import read, watch
from tests.diagnostics.loops import Net, adamw, train

HOSTILE = """<img src=x onerror="alert(1)">&amp;'</title></svg><script>alert(2)</script>"""
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def page() -> Iterator[Page]:
    names = ("chromium", "chromium-browser", "google-chrome")
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET).new_page()


def doctor(folder: Path, fault_at: int | None, layers: int = 3, name: str = HOSTILE, steps: int = 6) -> Path:
    model = Net(layers=layers)
    model.head = nn.Sequential()
    model.head.add_module(name, layer := nn.Linear(32, 5, device=model.stem.weight.device))
    model.bfloat16()

    def plant(step: int) -> None:
        if step == fault_at:
            layer.weight.grad.neg_()

    watch(lambda: train(model, adamw(model, 6e-7), before_step=plant, steps=steps), folder / "logs")
    assert report(read(folder / "logs"), folder, f"{name}.py", False, []) == 1
    return folder


def visit(page: Page, file: Path) -> None:
    """Open a page, and check what must hold of any."""
    requests: list[str] = []
    page.on("request", note := lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    page.remove_listener("request", note)
    assert requests == [file.as_uri()]
    assert page.locator("img, script").count() == 0
    for width in (400, 1200):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    for plot in ("Loss", "Gradient norm"):
        assert page.get_by_role("img", name=plot).locator("path").first.bounding_box()["width"] > 200


def test_the_doctors_page(page: Page, tmp_path: Path) -> None:
    visit(page, doctor(tmp_path, None) / "report.html")
    assert page.locator("h1").inner_text() == f"2 findings in 6 steps of {HOSTILE}.py"
    card, name = page.locator("#lost-updates"), f"head.{HOSTILE}.weight"
    assert "of updates changed no weight" in card.inner_text() and name not in card.inner_text()
    assert 'model = pw.wrap_model(model, "bf16_sr")' in card.locator("pre").inner_text().splitlines()[1]
    card.locator("summary").click()
    assert name in card.inner_text()
    bars = page.get_by_role("img", name="Lost updates by layer")
    assert bars.locator("rect.beyond").count() == 5 and f"head.{HOSTILE}" in bars.text_content()


def test_the_comparison_page(page: Page, tmp_path: Path) -> None:
    a, b = doctor(tmp_path / "a", None), doctor(tmp_path / "<b>", 5)
    assert main(["compare", str(a), str(b)]) == 1
    visit(page, b / "compare.html")
    assert page.locator("h1").inner_text() == "The runs differ"
    assert f"step 5: in the gradient of head.{HOSTILE}.weight" in page.locator("article").inner_text()
    first_red = page.get_by_role("img", name="Divergence by layer and step").locator("rect.beyond").first
    assert first_red.text_content().startswith(f"head.{HOSTILE}, step 5")
    assert first_red.get_attribute("x") == page.locator("rect.first").get_attribute("x")
    assert first_red.get_attribute("y") == page.locator("rect.first").get_attribute("y")

    assert main(["compare", str(a), str(a), "--out", str(tmp_path / "same.html")]) == 0
    visit(page, tmp_path / "same.html")
    assert page.locator("h1").inner_text() == "The runs are the same"
    assert page.locator("rect.beyond").count() == 0


def test_32_layers_make_one_screen_and_names_cannot_steer_it(
    tmp_path: Path, capsys: pytest.CaptureFixture
) -> None:
    doctor(tmp_path, None, layers=32, name="\x1b[2J", steps=2)
    summary = capsys.readouterr().out
    assert "layers.*.norm.weight (32)" in summary and len(summary.splitlines()) < 30
    assert "\x1b" not in summary and "\\x1b[2J" in summary
