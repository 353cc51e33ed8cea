"""What the rules that judge experiments share."""

from __future__ import annotations

from gradscope.diagnose.evidence import Evidence
from gradscope.record.experiments import Experiments
from gradscope.record.places import StackId


def was_checked(evidence: Evidence) -> bool:
    return evidence.record.experiments is not None


def experiments_of(evidence: Evidence) -> Experiments:
    return evidence.record.experiments or Experiments()


def in_module(evidence: Evidence, stack: StackId) -> str:
    """Such as ", in `model.attention`"; empty outside any module."""
    module = evidence.stack(stack).module
    return f", in `{module}`" if module else ""
