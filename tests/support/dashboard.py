"""Opening the dashboard of some runs in a browser, and what its tests write to a log."""

from contextlib import asynccontextmanager

from playwright.async_api import expect

from rollstream.dashboard.server import serve
from rollstream.runs.attach import AttachedRun
from rollstream.schemas.records import Metric
from tests.support.browser import open_page

HOSTILE = '<img src=x onerror="window.hit=1"></pre><script>window.hit=1</script>\x1b[31m\u202e'
SPELLED = HOSTILE[:-6] + r"\x1b[31m\u202e"
expect.set_options(timeout=60_000)


@asynccontextmanager
async def page_of(*runs, at="", **options):
    """The page of these `(log, recipe)`, opened `at` some state, such as "tab=rollouts"."""
    async with (
        serve([AttachedRun(*each) for each in runs], "127.0.0.1", 0) as url,
        open_page(f"{url}#{at}", **options) as page,
    ):
        yield page


def step(version, **values):
    return Metric(role="trainer", name="step", values={"version": version} | values)
