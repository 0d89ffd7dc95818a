"""The playground in Chromium, on the default model: `make browser-check`."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import WebDriverWait
from serve_support import PATIENCE, in_thread, wait_until
from support import random_pack

from dlmengine import Engine
from dlmengine.serve.access import Access

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# Keeps each number of masks that the first steered cell has shown.
COUNT_MASKS = """
window.counts = new Set();
const count = () => counts.add(document.querySelector(".steered").querySelectorAll(".mask").length);
new MutationObserver(count).observe(document.body, {childList: true, subtree: true});
"""
FREEZE_NEAR_THE_END = """
new MutationObserver((_, observer) => {
  const main = document.querySelector("main"), masks = main.querySelectorAll(".mask").length;
  if (masks > 36 || main.querySelectorAll(".text:has(.mask)").length < 6) return;
  observer.disconnect();
  main.after(Object.assign(main.cloneNode(true), {id: "frozen"}));
  main.hidden = true;
}).observe(document.body, {childList: true, subtree: true});
"""


class Page:
    def __init__(self, driver):
        self.driver = driver

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.driver.execute_script(script, selector)

    def wait(self, condition):
        WebDriverWait(self.driver, PATIENCE, 0.05).until(lambda _: condition())

    def open(self, server):
        self.driver.get(server.url)
        self.wait(lambda: self.one("#model").text or self.one("#login").is_displayed())

    def type(self, selector, *keys):
        self.one(selector).clear()
        self.one(selector).send_keys(*keys)

    def finish(self):
        self.wait(lambda: self.one("#results").get_attribute("aria-busy") == "false")

    def generate(self):
        self.one("#go").click()
        self.finish()


@pytest.fixture(scope="module")
def page():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver, "Put chromium and chromedriver on the PATH."
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in FLAGS + ("--no-sandbox",) * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.set_window_size(1200, 960)
        yield Page(chromium)


@pytest.fixture(scope="module")
def server(default_engine):
    with in_thread(default_engine) as client:
        yield client


def test_masks_resolve_into_what_generate_gives(page, server, default_engine):
    page.open(server)
    assert page.texts(".attribute label") == list(default_engine.pack.attributes)
    page.driver.execute_script(COUNT_MASKS)
    page.generate()
    assert page.driver.execute_script("return counts.size") > 10
    assert page.texts(".chip") == ["sports 1.4"]
    for cells, steer in ((".plain", None), (".steered", {"sports": 1.4})):
        samples = default_engine.generate(["I think this is"] * 3, steer=steer, seed=0)
        assert page.texts(cells) == [sample.text for sample in samples]
    assert page.driver.get_log("browser") == []

    scope = {}
    exec(page.texts("#code")[0], scope)  # the page's own Python, against the same server
    assert scope["reply"].choices[0].text == samples[0].completion

    if path := os.environ.get("SCREENSHOT"):
        page.driver.execute_script(FREEZE_NEAR_THE_END)
        page.one("#slider-0").send_keys(Keys.RIGHT * 12)
        page.wait(lambda: page.texts("#frozen"))
        page.one("body").screenshot(path)


def test_a_slider_steers_toward_either_pole_and_drops_the_run_before(page, server, default_engine):
    page.open(server)
    page.type("#n", "1")
    page.type("#length", "400")
    page.one("#go").click()
    wait_until(lambda: server.service.worker.running == 2)
    page.type("#length", "6")
    page.one("#slider-1").send_keys(Keys.HOME)
    page.finish()
    [chip] = page.texts(".chip")
    pole, strength = chip.split()
    [sample] = default_engine.generate(
        "I think this is", steer={pole: float(strength)}, seed=0, length=6
    )
    assert (pole, page.texts(".steered")) == ("business", [sample.text])
    assert server.service.worker.running == 0 and not page.one("#error").is_displayed()

    page.one("#reset").click()
    page.finish()
    assert page.texts(".steered") == page.texts(".plain") != [sample.text]


def test_gaps_are_filled_in_place(page, server):
    page.open(server)
    page.type("#prompt", "It was [MASK*3], at last.", Keys.CONTROL, Keys.ENTER)
    page.finish()
    assert page.texts(".steered .given") == ["It was", ", at last."] * 3
    assert len(page.texts(".steered .written")) >= 3 and not page.one("#length").is_enabled()


def test_a_phone_needs_no_sideways_scrolling(page, server):
    size = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    page.open(server)
    assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 390
    page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_key_errors_and_text_that_looks_like_markup(page, tiny_with_tokenizer, server):
    page.open(server)
    page.type("#prompt", MARKUP)
    page.type("#length", "2")
    page.generate()
    assert page.texts(".given") == [MARKUP] * 6 and not page.texts("body img, body b")

    pack = random_pack(poles={MARKUP: (MARKUP, "other")})
    engine = Engine.load(tiny_with_tokenizer["roberta"], pack, "cpu")
    with in_thread(engine, Access("key"), name=MARKUP) as guarded:
        page.open(guarded)
        page.type("#key", "wrong", Keys.ENTER)
        page.wait(lambda: "API key" in page.one("#error").text)
        page.type("#key", "key", Keys.ENTER)
        page.wait(lambda: page.one("#model").text == MARKUP)
        page.generate()
        assert page.texts(".chip") == [f"{MARKUP} 1"] and not page.texts("body img, body b")
        assert "tokens in" in page.one("#pace").text and not page.one("#login").is_displayed()

        page.type("#length", "128")
        page.generate()
        assert "limit of 128" in page.one("#error").text
