"""Reads the report in a browser, as its reader sees it."""

WIDTHS = (360, 720, 1280)


def chart(page, title):
    return page.locator(".card:not(:has(.card))", has_text=title).locator(".js-plotly-plot")


def lines(page, title):
    assert chart(page, title).locator(".scatterlayer .trace").count()
    return chart(page, title).evaluate("chart => chart.data.map((line) => line.y)")


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.wait_for_function(
        """() => [...document.querySelectorAll(".js-plotly-plot")].every(
            (chart) => Math.abs(chart.querySelector(".main-svg").clientWidth - chart.clientWidth) < 2)"""
    )


def assert_ticks_differ(page):
    axes = page.locator(".xaxislayer-above, .yaxislayer-above").evaluate_all(
        "axes => axes.map((axis) => [...axis.querySelectorAll('text')].map((tick) => tick.textContent))"
    )
    assert axes and [labels for labels in axes if len(set(labels)) < len(labels)] == []


def assert_readable(page):
    """At each width, nothing makes the page scroll sideways, and every reply has room."""
    for width in WIDTHS:
        resize(page, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(page.locator(".response").evaluate_all("all => all.map((each) => each.clientWidth)")) > 200
        assert_ticks_differ(page)
