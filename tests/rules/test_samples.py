"""Every sample, and both examples of every explanation page, get the finding that they state."""

import re
from importlib.resources import files
from pathlib import Path

import pytest
from programs import assert_explained, assert_quiet, run

from gradscope.capture.options import TraceOptions
from gradscope.codes import CODES

SAMPLES = sorted((Path(__file__).parents[2] / "sample_models").glob("*.py"))
NEEDS_RANKS = "unsynced-gradients"  # tests/frameworks/test_replicas.py runs its sample and its page


def options_for(text):
    """Some faults are found only by `gradscope check`, and their sample or page says so."""
    if "Command: check" in text or "Only `gradscope check`" in text:
        return TraceOptions(study="check")
    return None


def stated_code(sample):
    return re.search(r"^Finding: (\S+)", sample.read_text(), re.MULTILINE)[1]


@pytest.mark.parametrize(
    "sample", [path for path in SAMPLES if stated_code(path) != NEEDS_RANKS], ids=lambda path: path.stem
)
def test_sample(sample):
    result = run(
        sample.read_text().replace('__name__ == "__main__"', "True"),
        prelude="",
        options=options_for(sample.read_text()),
    )
    if stated_code(sample) == "none":
        assert_quiet(result)
    else:
        assert_explained(result, stated_code(sample))


def test_every_code_has_a_sample():
    assert {stated_code(sample) for sample in SAMPLES} == {*CODES, "none"}


@pytest.mark.parametrize("code", [code for code in CODES if code != NEEDS_RANKS])
def test_explanation(code):
    page = (files("gradscope") / "explanations" / f"{code}.md").read_text()
    wrong, right = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    assert [finding.code for finding in run(wrong, prelude="", options=options_for(page)).alarms] == [code]
    result = run(right, prelude="", options=options_for(page))
    assert (result.error, result.alarms) == (None, [])
