"""`make hardware-report` gets through its parts whatever they do."""

import runpy
from pathlib import Path

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "hardware_report.py"))


def test_a_part_that_fails_or_hangs_keeps_its_output_and_ends_nothing():
    part, lines = TOOL["Part"], []
    parts = [
        part("first", "-c 'print(11); raise SystemExit(3)'", 100),
        part("second", "-S -c 'import time; print(22); time.sleep(999)'", 2),
        part("third", "-c 'print(33)'", 100, "there is no GPU"),
        part("fourth", "-c 'print(44)'", 50),
    ]
    assert not TOOL["report"](parts, 100, lines.append)
    assert [line.strip() for line in lines if line.strip().isdigit()] == ["11", "22", "44"]
    assert lines[-4:] == [
        "- first: failed with status 3",
        "- second: ran out of time",
        "- third: skipped, because there is no GPU",
        "- fourth: passed",
    ]
