"""The explorer page in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait
from serving import MARKUP, SECRET, pictured_store, serving

import featstore

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage window-size=1400,1000"
    for flag in [*flags.split(), *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


class Page:
    def __init__(self, driver):
        self.driver = driver

    def each(self, selector, attribute="textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(n => n.{attribute})"
        return self.driver.execute_script(script, selector)

    def until(self, condition):
        return WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def one(self, selector):
        return self.until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def says(self, selector, text):
        return self.until(lambda: text in "".join(self.each(selector)))

    def shows(self, selector, rows):
        wanted = list(map(str, rows))
        return self.until(lambda: self.each(f"{selector} .card", "dataset.row") == wanted)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver


@pytest.fixture
def page(browser):
    yield Page(browser)
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny):
    store = featstore.open(pictured_store(tmp_path_factory.mktemp("explored"), tiny))
    with serving(store) as url:
        yield url, store


def test_browsing_and_comparing_by_keyboard(page, site):
    url, store = site
    page.driver.get(f"{url}/?page=2")
    assert page.shows("#pictures", range(48, 60))
    page.says("#filter-value", MARKUP)
    Select(page.one("#filter-value")).select_by_index(1)
    page.shows("#pictures", range(6))
    page.until(lambda: page.each("#pictures img", "naturalWidth") == [50] * 6)
    assert page.each("#pictures .text")[0] == MARKUP
    page.one("#clear").send_keys(Keys.ENTER)
    page.shows("#pictures", range(48))
    page.one("#where").send_keys("content == 'c1'", Keys.ENTER)
    page.shows("#pictures", range(6, 12))
    page.one("#pictures [data-row='7']").send_keys(Keys.ENTER)
    probes = store.results().dropna(subset="probe").set_index(["label", "layer"])["probe"]

    def shows_layer(layer):
        spaces = [{"layer": layer}, *({"probe": probes[n, layer]} for n in ("content", "style"))]
        for number, label in enumerate(["content", "content", "style"]):
            found = featstore.search(store, row=7, k=12, **spaces[number])
            page.shows(f"#found{number}", found["row"])
            marks = [text == "✓ right" for text in page.each(f"#found{number} .mark")]
            assert marks == (found[label] == store.labels[label][7]).tolist()

    shows_layer(3)
    assert page.driver.switch_to.active_element.get_attribute("id") == "neighbours"
    page.one("#layer").send_keys(Keys.LEFT)
    page.says("#found1", "not trained at layer 2")
    page.one("#layer").send_keys(Keys.LEFT)
    shows_layer(1)
    page.driver.get(page.driver.current_url)
    shows_layer(1)
    page.one("#where").send_keys("lam == 0", Keys.ENTER)
    page.shows("#found0", featstore.search(store, row=7, k=12, layer=1, where="lam == 0")["row"])
    page.one("#to-curves").send_keys(Keys.ENTER)
    page.says(".legend", "style probe, 8-D")
    scores = store.results().query("label == 'content'")["recall_at_1"]
    cells = [cell for cell in page.each("figure:first-child td") if cell]
    assert cells == [f"{score:.4f}" for score in scores]
    assert page.driver.title == "s.zarr · featstore"


def test_new_images_and_mistakes(page, site):
    url, store = site
    page.driver.get(f"{url}/?view=neighbours")
    page.says("#query", "Pick a picture")
    file = store.path.parent / "images" / "20.png"
    page.one("#file").send_keys(str(file))
    assert page.shows("#found0", [20, *featstore.search(store, row=20, layer=3, k=11)["row"]])
    assert not page.each(".mark")
    page.driver.execute_script(
        """const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["words"], "<b>a.png"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));"""
    )
    page.says("#found0 [role=alert]", "not an image")
    assert page.each("#query h2") == ["<b>a.png"]
    page.one("#to-browse").click()
    page.one("#where").send_keys("lam == 9", Keys.ENTER)
    page.says("#pictures", "No picture passes")
    page.one("#where").send_keys(" and", Keys.ENTER)
    page.says("#pictures [role=alert]", "not well formed")


def test_a_token_and_a_store_with_no_pictures_or_probes(page, grid):
    with serving(grid, SECRET) as url:
        page.driver.get(f"{url}/?view=neighbours&row=1")
        page.until(page.one("#token").is_displayed)
        page.one("#token").send_keys(SECRET, Keys.ENTER)
        page.says("#found0", "No picture")
        page.says("#found2", "No current style probe")
        page.driver.execute_script("sessionStorage.clear()")
        page.driver.get(f"{url}/?view=curves#token={SECRET}")
        page.says("#curves", "No current scores")
        assert SECRET not in page.driver.current_url
    page.one("#to-browse").click()
    page.says("#pictures [role=alert]", "does not answer")
