import pytest

from tests.api.load import hold_and_stream


@pytest.mark.slow
def test_a_thousand_streams_with_ten_thousand_jobs_behind_them():
    figures = hold_and_stream(streams=1000, jobs=10_000, tenants=200, tokens=5, step_s=0, idle_s=0.1)
    assert figures["jobs queued"] >= 10_000
    assert figures["streams with exactly their tokens"] == 1000
    assert figures["memory with all streams open, MB"] - figures["memory at the start, MB"] < 150
