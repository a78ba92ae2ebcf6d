"""Opens the web page in a browser, and reads its charts."""

import pytest
from playwright.sync_api import expect

from tests.support.serving import served

# A chart is a canvas, so what it draws is read from the uPlot object on its element.
_SERIES = """(element) => {
    const { plot } = element;
    const pointsOf = (values) => plot.data[0].map((x, at) => [x, values[at]]).filter(([, y]) => y != null);
    const entries = plot.series.map((series, index) => [series.label, pointsOf(plot.data[index])]);
    return Object.fromEntries(entries.slice(1));
}"""
_PIXEL = """(element, [x, y]) => {
    const { plot } = element;
    const left = plot.valToPos(x, "x", true);
    const top = plot.valToPos(y, "y", true);
    const alphas = plot.ctx.getImageData(left - 1, top - 1, 3, 3).data.filter((_, at) => at % 4 === 3);
    return { top, is_painted: Math.max(...alphas) > 0 };
}"""


@pytest.fixture
def url(home, store):
    """Of the home's API, with no cluster behind it."""
    return served(home)


@pytest.fixture
def context(browser):
    """It fails the test on a script's error, and on anything that the Content-Security-Policy blocks."""
    faults = []
    expect.set_options(timeout=60_000)
    with browser.new_context(has_touch=True) as context:
        context.set_default_timeout(60_000)
        context.on("weberror", lambda each: faults.append(each.error))
        context.on("console", lambda each: "Security Policy" in each.text and faults.append(each.text))
        yield context
    assert not faults


def sign_in(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def opened(context, address, token=None):
    page = context.new_page()
    page.goto(address)
    if token:
        sign_in(page, token)
    return page


def chart(page, title):
    return page.get_by_role("img", name=title, exact=True)


def series_of(chart):
    """Each series' points, by its label: "series-0 y" is the first line, and "series-0 raw" it unsmoothed."""
    return chart.evaluate(_SERIES)


def pixel_at(chart, point):
    """The point's distance from the `top` of the canvas, and whether the canvas `is_painted` there."""
    return chart.evaluate(_PIXEL, point)


def x_labels_of(chart):
    return chart.evaluate("(element) => element.plot.axes[0]._values")
