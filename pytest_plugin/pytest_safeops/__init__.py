"""A pytest plugin, by which `@pytest.mark.safeops_watch` fails a test on a finding.

pytest loads it in every suite where safeops is installed, so it imports torch only for such a test.
"""

from collections.abc import Generator

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "safeops_watch(**options): run the test under safeops.watch(**options), and fail it on a "
        "finding, on an incomplete check, or if it compiles nothing",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if (marker := item.get_closest_marker("safeops_watch")) is None:
        return (yield)
    from safeops import watch

    with watch(*marker.args, **marker.kwargs) as report:
        try:
            yield
        except Exception as error:
            if report.findings:  # they may well be why it failed
                error.add_note(str(report))
            raise
    if report.findings or report.unchecked or not report.graphs:
        pytest.fail(str(report), pytrace=False)
    return None
