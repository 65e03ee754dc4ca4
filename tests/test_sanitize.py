"""The verdict of `tests.sanitize`, given a stand-in for compute-sanitizer."""

import pytest

from tests import sanitize

RAN = f"echo {sanitize.FINISHED}"
NO_ERRORS = "echo ERROR SUMMARY: 0 errors"


@pytest.mark.parametrize(
    "script, clean",
    [
        (f"{RAN}; {NO_ERRORS}", True),
        (f"{RAN}; echo 'RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'", True),
        (f"{RAN}; echo 'RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'", False),
        (f"{RAN}; echo ERROR SUMMARY: 10 errors", False),
        (f"{RAN}; {NO_ERRORS}; exit 1", False),
        (NO_ERRORS, False),
        (RAN, False),
    ],
)
def test_only_a_whole_run_with_no_finding_is_clean(tmp_path, script, clean):
    (tool := tmp_path / "tool").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    assert sanitize.check(str(tool), "memcheck", seconds=60) is clean
