"""Runs a program with the experiments of `gradscope check`, in this process."""

from programs import PRELUDE, run

from gradscope.capture.options import TraceOptions


def checked(body, prelude=PRELUDE):
    result = run(body, prelude=prelude, options=TraceOptions(study="check"))
    assert result.error is None, repr(result.error)
    assert not any("inside gradscope" in check.detail for check in result.report.checks), result.report.checks
    return result


def row(result, name):
    return next(check for check in result.report.checks if check.name == name)


def assert_row(result, name, status, words=""):
    assert [finding.title for finding in result.alarms] == []
    check = row(result, name)
    assert check.status == status, check.detail
    assert words in check.detail
