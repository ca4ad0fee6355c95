"""Headless Chromium and Firefox, as a reader of the HTML page uses them."""

import itertools
import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.select import Select

from made_up_runs import log_of
from testlanes.report.html import render_html

PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}


def start(name):
    browser, driver = map(shutil.which, PROGRAMS[name])
    if name == "chromium":
        options, service, kind = (
            webdriver.ChromeOptions(),
            webdriver.ChromeService,
            webdriver.Chrome,
        )
        flags = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
        flags += " --no-sandbox" * (os.geteuid() == 0)
    else:
        options, service, kind = (
            webdriver.FirefoxOptions(),
            webdriver.FirefoxService,
            webdriver.Firefox,
        )
        flags = ""
    for flag in ["--headless", *flags.split()]:
        options.add_argument(flag)
    options.binary_location, options.enable_bidi = browser, True
    return kind(options=options, service=service(driver))


class Page:
    def __init__(self, name, folder):
        self.driver, self.folder = start(name), folder
        self.numbers = itertools.count()
        self.errors = []
        self.driver.script.add_javascript_error_handler(self.errors.append)

    def open(self, run, read_log=log_of, width=1280):
        path = self.folder / f"report-{next(self.numbers)}.html"
        path.write_text(render_html(run, read_log), encoding="utf-8")
        self.visit(path.as_uri(), width)

    def visit(self, address, width=1280):
        self.driver.get("about:blank")
        size = {"width": width, "height": 844}
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport=size
        )
        self.driver.get(address)
        self.settle()

    def evaluate(self, code, *arguments):
        return self.driver.execute_script(f"return {code}", *arguments)

    def settle(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def each(self, selector, code):
        return self.evaluate(
            f"[...document.querySelectorAll(arguments[0])].map(node => {code})", selector
        )

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def click(self, selector, text=""):
        index = next(at for at, each in enumerate(self.texts(selector)) if text in each)
        node = self.each(selector, "node")[index]
        self.evaluate("arguments[0].scrollIntoView({block: 'center'})", node)
        node.click()
        self.settle()

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()
        self.settle()

    def back(self):
        self.evaluate(
            "new Promise(done => { onpopstate = () => setTimeout(done); history.back(); })"
        )

    def unfold_all(self):
        while self.each("details:not([open])", "node.open = true"):
            self.settle()

    def search(self, text):
        self.each("input", "(node.focus(), node.select())")
        self.press(text)

    def scroll_by_wheel(self, pixels):
        """Turns the wheel over the page's left edge. Returns `scrollY`, once scrolling is over."""
        origin = ScrollOrigin.from_viewport(5, 400)
        ActionChains(self.driver, duration=0).scroll_from_origin(origin, 0, pixels).perform()
        return self.evaluate("new Promise(done => setTimeout(() => done(scrollY), 500))")

    def choose_lane(self, text):
        Select(*self.each("select", "node")).select_by_visible_text(text)
        self.settle()

    def rows(self):
        return self.texts("tbody .name")

    def point(self, row, *fractions, presses=False):
        """Moves the mouse along a row of the timeline, to each fraction of its width."""
        self.each("#timeline", "node.scrollIntoView()")
        box = self.each("canvas", "node.getBoundingClientRect().toJSON()")[row]
        actions = ActionBuilder(self.driver, duration=0)
        for at, fraction in enumerate(fractions):
            actions.pointer_action.move_to_location(
                box["x"] + box["width"] * fraction, box["y"] + box["height"] / 2
            )
            if presses and not at:
                actions.pointer_action.pointer_down()
        if presses:
            actions.pointer_action.pointer_up()
        actions.perform()
        self.settle()

    def painted(self, row, fraction):
        """The legend's name for the colour at a point of the timeline."""
        pixel = f"node.getContext('2d').getImageData(node.width * {fraction}, 22, 1, 1).data"
        *colour, alpha = self.each("canvas", f"[...{pixel}]")[row]
        swatch = "[getComputedStyle(node).backgroundColor, node.parentNode.textContent]"
        return dict(self.each(".legend .dot", swatch))[f"rgb{tuple(colour)}"] if alpha else "idle"
