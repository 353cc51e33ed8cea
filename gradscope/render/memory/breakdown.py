"""Groups the memory at the peak by kind, line and module, and words why each part is alive."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from gradscope import ops
from gradscope.findings import Report
from gradscope.quantities import bytes_text, counted
from gradscope.record.memory import KINDS, Allocation, MemoryKind
from gradscope.record.model import Record
from gradscope.record.places import Span
from gradscope.render.sources import Sources
from gradscope.torch_errors import requested_bytes

KIND_NAMES = dict(zip(KINDS, ("parameters", "gradients", "optimizer state", "activations", "other"), strict=True))
_PHASES = {
    "setup": "before training begins",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "step": "in the optimizer's step",
}
_USES = {
    "gradient": "a gradient on its way through backward",
    "recomputed": "recomputed by a checkpoint for backward",
    "checkpoint input": "kept as the input of a checkpoint",
    "mapped": "the rest of a memory-mapped file",
}
_LITTLE = 0.1  # of the peak


@dataclass(frozen=True)
class Part:
    """The allocations of one line that are alive for one reason."""

    size: int
    kind: MemoryKind
    reason: str
    allocations: list[Allocation]  # largest first

    @property
    def tensors(self) -> str:
        """Such as `4 x float32 [8, 128]`."""
        forms = Counter((one.dtype, one.shape) for one in self.allocations if one.shape is not None)
        if not forms:
            return ""
        (dtype, shape), count = next(iter(forms.items()))
        text = f"{dtype} {list(shape or ())}"
        if len(forms) > 1:
            return f"{counted(forms.total(), 'tensor')} up to {text}"
        return text if count == 1 else f"{count:,} x {text}"


@dataclass(frozen=True)
class Line:
    span: Span | None  # None for what no line of the user's was seen to make
    size: int
    parts: list[Part]  # largest first


@dataclass(frozen=True)
class ModuleShare:
    name: str  # numbered blocks share one, such as `model.blocks.*.attention`
    detail: str  # its class, and whether its children are listed apart
    size: int
    kinds: dict[MemoryKind, int]


def measured_record(report: Report) -> Record | None:
    """Of the process that ran out of memory, or else of the one with the highest peak."""
    ranked = [((record.memory.failed, record.memory.peak), record) for record in report.records if record.memory]
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


class Breakdown:
    def __init__(self, report: Report, record: Record, reached_limit: bool = False) -> None:
        assert record.memory is not None
        self.report = report
        self.record = record
        self.profile = record.memory
        self.sources = Sources(record)
        self.kinds = {kind: self.profile.size_of(kind) for kind in KINDS}
        self.span = record.stacks[self.profile.stack].span
        self._reached_limit = reached_limit

    def share(self, size: int) -> str:
        return f"{size / max(self.profile.peak, 1):.0%}"

    @property
    def requested(self) -> int | None:
        """The size of the allocation that failed."""
        messages = [failure.message for failure in self.record.failures if failure.fatal and failure.shortage]
        return requested_bytes(messages[0]) if messages else None

    @property
    def headline(self) -> str:
        profile = self.profile
        device = "the CPU" if profile.device == "cpu" else profile.device
        when = _PHASES[profile.phase]
        if profile.phase != "setup":
            when += f" of iteration {profile.iteration:,}"
        if not profile.failed:
            return f"the peak is {bytes_text(profile.peak)} on {device}, {when}"
        wanted = "more" if self.requested is None else f"{bytes_text(self.requested)} more"
        return f"out of memory on {device} {when}: {bytes_text(profile.peak)} were in use, and it asked for {wanted}"

    @property
    def activity(self) -> str:
        """What was running at the peak."""
        return _activity(self.profile.op, self.profile.phase)

    @cached_property
    def lines(self) -> list[Line]:
        by_line: dict[tuple[str, int] | None, list[Allocation]] = {}
        for allocation in sorted(self.profile.allocations, key=lambda allocation: -allocation.size):
            span = self.record.stacks[allocation.stack].span
            by_line.setdefault((span.file, span.line) if span else None, []).append(allocation)
        # A failure also stops backward calls that would have run.
        ran_to_the_end = not self.profile.failed and self.report.exit_status == 0
        lines = [
            Line(self.record.stacks[allocations[0].stack].span, _size(allocations), _parts(allocations, ran_to_the_end))
            for allocations in by_line.values()
        ]
        return sorted(lines, key=lambda line: -line.size)

    @cached_property
    def modules(self) -> list[ModuleShare]:
        by_module: dict[str, Counter[MemoryKind]] = {}
        for allocation in self.profile.allocations:
            if allocation.module:
                by_module.setdefault(self._group_of(allocation.module), Counter())[allocation.kind] += allocation.size
        shares = [
            ModuleShare(name, self._detail(name, by_module), kinds.total(), dict(kinds.most_common()))
            for name, kinds in by_module.items()
        ]
        return sorted(shares, key=lambda share: -share.size)

    @property
    def verdict(self) -> str:
        """What can lower the peak, where no patch does."""
        peak, kinds = self.profile.peak, self.kinds
        weights = kinds["parameters"] + kinds["gradients"] + kinds["optimizer"]
        is_checkpointed = any(allocation.use == "recomputed" for allocation in self.profile.allocations)
        if self.profile.failed and (self.requested or 0) > peak:
            return "the request alone is larger than all that was in use: check the shapes there, or work in chunks"
        if 2 * weights >= peak and kinds["activations"] < 2 * _LITTLE * peak:
            return (
                f"checkpointing will not help: parameters, gradients and optimizer state are {self.share(weights)} of"
                f" the peak, and activations {self.share(kinds['activations'])}. Freeze layers, use a lower precision"
                " or an optimizer with less state, or shard the model"
            )
        if self.profile.savings:
            return ""
        if 2 * kinds["activations"] >= peak or is_checkpointed:
            return (
                "no patch was found to lower the peak. Activations shrink with the batch size: use smaller batches,"
                " and accumulate their gradients"
            )
        return "no patch was found to lower the peak; the largest lines above are the ones to change"

    @property
    def notes(self) -> list[str]:
        """What the numbers leave out."""
        profile, report = self.profile, self.report
        notes = []
        if profile.reserved is not None:
            beyond = bytes_text(max(profile.reserved - profile.peak, 0))
            notes.append(f"the allocator reserved up to {bytes_text(profile.reserved)}, {beyond} beyond this peak")
        if not profile.from_allocator:
            notes.append("the allocator did not report, so only tensors are counted, and no workspace of operations")
        if profile.borrowed > _LITTLE * _LITTLE * profile.peak:
            notes.append(f"not counted: {bytes_text(profile.borrowed)} of tensors that use NumPy's or a file's memory")
        if len(report.records) > 1:
            who = "the process" if self.record.process.rank is None else f"rank {self.record.process.rank}"
            notes.append(f"this is {who}, which needs the most of {len(report.records)} processes")
        if report.exit_status != 0 and not profile.failed:
            notes.append("the program failed or was killed, and this is the peak until then")
        elif self._reached_limit:
            measured = counted(report.iterations, "iteration")
            notes.append(f"the run was ended after {measured}; raise --max-iterations to measure what comes later")
        notes += [f"the measurement is incomplete, since gradscope failed: {error}" for error in report.internal_errors]
        notes += [f"{alarm.code}: {alarm.title}" for alarm in report.alarms if alarm.code == "graph-growth"]
        return notes

    def _detail(self, group: str, groups: Iterable[str]) -> str:
        pattern = re.escape(group).replace(r"\*", r"\d+")
        types = {facts.type for name, facts in self.profile.modules.items() if re.fullmatch(pattern, name)}
        detail = types.pop() if len(types) == 1 else ""
        if any(other.startswith(f"{group}.") for other in groups):
            return f"{detail or 'the module'} itself"
        return detail

    def _group_of(self, module: str) -> str:
        """Numbered blocks count as one, but not the numbered layers that they consist of."""
        parts = module.split(".")
        for depth, part in enumerate(parts):
            facts = self.profile.modules.get(".".join(parts[: depth + 1]))
            if part.isdecimal() and facts is not None and facts.children:
                return ".".join([*parts[:depth], "*", *parts[depth + 1 : depth + 2]])
        return module


def _size(allocations: list[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)


def _parts(allocations: list[Allocation], ran_to_the_end: bool) -> list[Part]:
    groups: dict[tuple[MemoryKind, str], list[Allocation]] = {}
    for allocation in allocations:
        groups.setdefault((allocation.kind, _reason(allocation, ran_to_the_end)), []).append(allocation)
    parts = [Part(_size(group), kind, reason, group) for (kind, reason), group in groups.items()]
    return sorted(parts, key=lambda part: -part.size)


def _reason(allocation: Allocation, ran_to_the_end: bool) -> str:
    if allocation.kind in ("parameters", "gradients", "optimizer"):
        return KIND_NAMES[allocation.kind]
    reasons = []
    if allocation.saved_by:
        unused = ", which did not run" if allocation.abandoned and ran_to_the_end else ""
        reasons.append(f"saved for {_activity(allocation.saved_by, 'backward')}{unused}")
    if allocation.variables:
        name = re.sub(r"\[\d+\]", "[...]", allocation.variables[0].text)
        reasons.append(f"held by `{name}`")
    if reasons:
        return ", and ".join(reasons)
    if allocation.use in _USES:
        return _USES[allocation.use]
    if allocation.use == "workspace" or allocation.phase in ("backward", "step"):
        return f"temporary, in {_activity(allocation.op, allocation.phase)}"
    return "an intermediate result, or held by a library"


def _activity(op: str, phase: str) -> str:
    if "Compiled" in op:
        return "the backward of compiled code"
    if op == "compiled":
        return "compiled code"
    if "Backward" in op:
        return f"the backward of `{ops.node_name(op)}`"
    if phase == "step":
        return f"the step of `{op}`" if op[:1].isupper() else "the optimizer's step"
    return f"`{op.strip('_')}`" if op else "library code"
