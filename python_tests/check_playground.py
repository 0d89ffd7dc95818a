"""The playground in Chromium, on the default model: `make browser-check`."""

import json
import os
import shutil
import subprocess
import time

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
const masks = () => document.querySelector(".steered")?.querySelectorAll(".mask");
const count = () => counts.add(masks()?.length);
new MutationObserver(count).observe(document.body, {childList: true, subtree: true});
"""
REQUESTS = "return performance.getEntriesByType('resource').length"
FREEZE_NEAR_THE_END = """
new MutationObserver((_, observer) => {
  const main = document.querySelector("main"), masks = main.querySelectorAll(".mask").length;
  if (masks > 18 || main.querySelectorAll(".steered:has(.mask)").length < 3) return;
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

    def sees(self, selector):
        """Whether its top edge is within the window."""
        script = "const {top, height} = arguments[0].getBoundingClientRect();"
        script += "return height > 0 && top >= -1 && top + 16 <= innerHeight"
        return self.driver.execute_script(script, self.one(selector))

    def values(self):
        script = "return [...document.querySelectorAll('#form :is(input, textarea)')]"
        return self.driver.execute_script(script + ".map((e) => e.value)")

    def slide(self, selector, *keys):
        self.one(selector).send_keys(*keys)
        time.sleep(0.5)  # until it has settled
        self.finish()

    def open(self, server, address=None):
        self.driver.get("about:blank")
        self.driver.get(address or server.url)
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
        chromium.set_window_size(1200, 1040)
        yield Page(chromium)


@pytest.fixture(scope="module")
def engine():
    return Engine.load(device="cpu", weights="int8")


@pytest.fixture(scope="module")
def server(engine):
    with in_thread(engine) as client:
        yield client


@pytest.fixture(scope="module")
def small(tiny_with_tokenizer):
    return Engine.load(tiny_with_tokenizer["roberta"], random_pack(), "cpu")


@pytest.fixture
def phone(page):
    size = {"width": 390, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield page
    page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def printed_by_snippets(page, capsys):
    """The texts from the page's own Python, which its curl commands must give too."""
    capsys.readouterr()
    exec(page.texts("#python")[0], {})
    printed = capsys.readouterr().out
    script = page.texts("#curl")[0].replace("\ncurl", "; echo; curl")
    replies = subprocess.run(
        ["sh", "-c", script], capture_output=True, text=True, check=True
    ).stdout
    texts = [c["text"] for reply in replies.split("\n") for c in json.loads(reply)["choices"]]
    assert printed == "".join(f"{text}\n" for text in texts)
    return texts


def test_masks_resolve_into_what_generate_gives_at_each_press(page, server, engine):
    page.open(server)
    assert page.texts(".attribute label") == list(engine.pack.attributes)
    page.type("#length", "14")
    page.driver.execute_script(COUNT_MASKS)
    page.generate()
    assert page.driver.execute_script("return counts.size") > 10
    assert page.texts(".chip") == ["sports 1.4"]
    for cells, steer in ((".plain", None), (".steered", {"sports": 1.4})):
        samples = engine.generate(["I think this is"] * 3, steer=steer, seed=0, length=14)
        assert page.texts(cells) == [sample.text for sample in samples]
    assert page.driver.get_log("browser") == []

    first = page.texts(".text")
    page.generate()
    assert page.texts(".text") == first

    if path := os.environ.get("SCREENSHOT"):
        page.type("#length", "28")
        page.driver.execute_script(FREEZE_NEAR_THE_END)
        page.one("#slider-0").send_keys(Keys.RIGHT * 12)
        page.wait(lambda: page.texts("#frozen"))
        page.one("body").screenshot(path)


def test_a_slider_steers_toward_either_pole_and_drops_the_run_before(page, server, engine):
    page.open(server)
    page.type("#n", "1")
    page.type("#length", "400")
    page.one("#go").click()
    wait_until(lambda: server.service.worker.running == 1)
    page.type("#length", "6")
    page.slide("#slider-1", Keys.HOME)
    [chip] = page.texts(".chip")
    pole, strength = chip.split()
    [sample] = engine.generate("I think this is", steer={pole: float(strength)}, seed=0, length=6)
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


def test_stop_keeps_the_partial_text_and_frees_the_server(page, server):
    page.open(server)
    assert not page.one("#stop").is_displayed()
    page.type("#length", "200")
    page.one("#go").click()
    page.wait(lambda: page.texts(".written"))
    page.one("#stop").click()
    page.finish()
    wait_until(lambda: server.service.worker.running == 0)
    assert page.texts(".written") and page.texts(".mask") and page.one("#pace").text == "Stopped."
    assert not page.one("#error").is_displayed()


def test_the_snippets_give_the_texts_shown_whatever_changes_afterwards(page, server, capsys):
    page.open(server)
    page.type("#prompt", prompt := 'She said "it\'s $HOME\\n", and')
    page.type("#length", "5")
    page.type("#regex", r"[a-z ]+\.")
    page.one("#seed").clear()
    page.generate()
    assert page.one("#seed").get_attribute("value").isdecimal()
    page.type("#seed", "7")
    shown = page.texts(".plain") + page.texts(".steered")
    assert [prompt + text for text in printed_by_snippets(page, capsys)] == shown
    assert all(text.endswith(".") for text in shown)

    page.one("summary").click()
    for name in ("python", "curl"):
        page.one(f"[data-copies={name}]").click()
        page.type("#prompt", Keys.CONTROL, "v")
        assert page.one("#prompt").get_attribute("value") == page.texts(f"#{name}")[0]


def test_the_rewrite_tab_shows_the_edits_in_place(page, server, engine, capsys):
    page.open(server)
    page.one("#tab-rewrite").click()
    text = "🙂 The food was cold, and the waiter was rude."
    page.driver.execute_script("document.getElementById('original').value = arguments[0]", text)
    page.driver.execute_script("document.querySelector('#slider-1').value = 0")
    page.slide("#slider-0", Keys.RIGHT * 20)
    pole, strength = page.texts(".chip")[0].split()
    [expected] = engine.rewrite(text, {pole: float(strength)}, seed=0)
    assert expected.edits and page.texts("del") == [e["old"] for e in expected.edits if e["old"]]
    page.driver.execute_script("document.querySelectorAll('del').forEach((e) => e.remove())")
    assert page.texts(".rewritten") == [expected.text] == printed_by_snippets(page, capsys)


def test_the_address_holds_the_settings(page, small):
    with in_thread(small) as server:
        page.open(server)
        defaults = page.values()
        page.type("#prompt", "a & b #c=+%")
        page.type("#length", "3")
        page.slide("#slider-2", Keys.LEFT * 3)
        page.type("#seed", "5")
        chosen, address = page.values(), page.driver.current_url
        page.open(server, address)
        assert page.values() == chosen != defaults


def test_a_held_arrow_key_makes_one_request(page, small):
    with in_thread(small) as server:
        page.open(server)
        page.type("#length", "2")
        page.generate()
        page.driver.execute_script(
            "performance.clearResourceTimings(); arguments[0].focus()", page.one("#slider-0")
        )
        key = {"key": "ArrowRight", "windowsVirtualKeyCode": 39}
        for repeat in range(40):
            page.driver.execute_cdp_cmd("Input.dispatchKeyEvent", key | {"type": "rawKeyDown"})
            time.sleep(0 if repeat else 0.5)  # a keyboard waits before it repeats
        page.driver.execute_cdp_cmd("Input.dispatchKeyEvent", key | {"type": "keyUp"})
        page.wait(lambda: "positive 2" in page.texts(".chip"))
        page.finish()
        page.wait(lambda: page.driver.execute_script(REQUESTS))
        assert page.driver.execute_script(REQUESTS) == 1


def test_a_server_that_stops_and_comes_back_with_a_key(page, small):
    with in_thread(small) as server:
        page.open(server)
        page.type("#length", "4")
        page.slide("#slider-0", Keys.RIGHT * 5)
    texts, settings = page.texts(".text"), page.values()
    page.generate()
    assert "server cannot be reached" in page.one("#error").text
    assert page.texts(".text") == texts and len(texts) == 6

    with in_thread(small, Access("secret"), port=server.port):
        page.generate()
        assert page.sees("#key") and not page.one("#error").is_displayed()
        for wrong in ("wrong", "ключ"):
            page.driver.execute_script("document.getElementById('wrong').textContent = ''")
            page.type("#key", wrong, Keys.ENTER)
            page.wait(lambda: page.one("#login #wrong").text == "That key is wrong.")
        page.type("#key", "secret", Keys.ENTER)
        page.wait(lambda: not page.one("#login").is_displayed())
        page.generate()
        assert (page.values(), page.texts(".text")) == (settings, texts)
        assert "tokens from" in page.one("#pace").text
        assert "secret" not in page.driver.current_url + page.texts("#snippets")[0]


def test_on_a_phone_the_busy_state_the_result_and_an_error_are_in_view(phone, server):
    phone.open(server)
    assert not phone.sees("#status")
    phone.type("#length", "8")
    phone.one("#go").click()
    assert phone.sees("#stop") and phone.one("#pace").text == "Writing…"
    phone.finish()
    assert phone.sees(".steered")
    assert phone.driver.execute_script("return document.documentElement.scrollWidth") <= 390
    if path := os.environ.get("SCREENSHOT"):
        phone.driver.save_screenshot(path.replace(".png", "-phone.png"))

    phone.type("#length", "512")
    phone.generate()
    assert phone.sees("#error") and "limit of 512" in phone.one("#error").text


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
        page.wait(lambda: "key is wrong" in page.one("#wrong").text)
        page.type("#key", "key", Keys.ENTER)
        page.wait(lambda: page.one("#model").text == MARKUP)
        page.generate()
        assert page.texts(".chip") == [f"{MARKUP} 1"] and not page.texts("body img, body b")
        assert "tokens from" in page.one("#pace").text and not page.one("#login").is_displayed()

        page.type("#length", "128")
        page.generate()
        assert "limit of 128" in page.one("#error").text
