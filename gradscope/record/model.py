"""The record of one process."""

from __future__ import annotations

from msgspec import Struct, field

from gradscope.record import facts
from gradscope.record.experiments import Experiments
from gradscope.record.flow import Flow, Jump, NormSample, UpdateSizes
from gradscope.record.gaps import Gap, GapKind
from gradscope.record.graph import Backward, Graph
from gradscope.record.loss_inputs import Activation, Broadcast
from gradscope.record.memory import MemoryProfile
from gradscope.record.modes import ActiveDropout, EvalModeTraining, TrainModePass
from gradscope.record.places import Stack
from gradscope.record.rates import GroupRate, Scheduler
from gradscope.record.replicas import Replication
from gradscope.record.training import Event, History, Optimizer, Parameter, Sample
from gradscope.record.updates import CarriedGradients, Clip, StepEffect, WriteAfterStep

FORMAT = 2


class Process(Struct, omit_defaults=True):
    """Who wrote a record, and how that process ended."""

    run_id: str = ""
    command: tuple[str, ...] = ()
    directory: str = ""  # where the run started; paths are shown relative to it
    versions: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    exit_status: int | None = None  # None while it runs, or when it was killed; negative for a signal
    first: bool = False  # the process that `gradscope trace` started, not one of its children
    started: float = 0.0  # when the run began, in seconds since the epoch
    updated: float = 0.0  # when this record was taken
    ignore: tuple[str, ...] = ()  # codes silenced by options and settings
    missing_packages: tuple[str, ...] = ()  # that were to be included, and cannot be imported
    stopped: bool = False  # by `--max-iterations` or `--stop-on`
    is_launcher: bool = False  # `command` is a whole command line, not what would follow `python`

    @property
    def ran_to_end(self) -> bool:
        return self.exit_status == 0 and not self.stopped


class Record(Struct):
    format: int = FORMAT
    process: Process = field(default_factory=Process)
    iterations: int = 0
    nodes: int = 0  # created, walked or not
    internal_errors: list[str] = field(default_factory=list, name="faults")  # the record is then incomplete
    gaps: list[Gap] = []
    observed: list[tuple[int, int]] = []  # the first and the last of each stretch of iterations that was seen in full
    training_threads: int = 1  # that called backward or stepped an optimizer

    sources: dict[str, str] = {}
    stacks: list[Stack] = []
    module_classes: dict[str, str] = {}  # by the module's name: "Linear" for "model.head"
    graphs: list[Graph] = []
    backwards: list[Backward] = []  # of the iterations that were kept, in order of time
    samples: list[Sample] = []
    norm_samples: list[NormSample] = []
    flows: list[Flow] = []  # each line's first and latest measured calls, in order of time
    update_sizes: list[UpdateSizes] = []
    jumps: list[Jump] = []

    parameters: list[Parameter] = []
    optimizers: list[Optimizer] = []
    rates: list[GroupRate] = []
    schedulers: list[Scheduler] = []
    step_effects: list[StepEffect] = []
    writes_after_steps: list[WriteAfterStep] = []
    carried_gradients: list[CarriedGradients] = []
    clips: list[Clip] = []
    replication: Replication = field(default_factory=Replication)
    histories: list[History] = []
    watched: bool = False  # a hook or `retain_grad` looks at gradients on their way
    timeline: list[tuple[int, Event]] = []  # the first backward calls, clearings and steps, with their iterations

    calls: list[facts.CallSummary] = []
    cuts: list[facts.Cut] = field(default_factory=list, name="marks")
    crossings: list[facts.Crossing] = []
    reuses: list[facts.Reuse] = []
    live_nodes: list[facts.LiveNodes] = []
    holders: list[facts.Holder] = []
    hidden_writes: list[facts.HiddenWrite] = []
    kept_gradients: list[facts.KeptGradient] = []
    blockages: list[facts.Blockage] = []
    nonfinite: list[facts.Nonfinite] = []
    unobserved_nonfinite: facts.UnobservedNonfinite | None = None
    segments: list[facts.Segment] = []
    compiled: list[facts.CompiledOp] = []
    failures: list[facts.Failure] = []
    memory: MemoryProfile | None = None  # only in a trial of `gradscope memory`
    experiments: Experiments | None = None  # only in a run of `gradscope check`

    has_loss_inputs: bool = False  # shapes and activations were followed
    broadcasts: list[Broadcast] = []
    activations: list[Activation] = []
    has_mode_dependent_layers: bool = False
    eval_mode_trainings: list[EvalModeTraining] = []
    train_mode_passes: list[TrainModePass] = []
    active_dropouts: list[ActiveDropout] = []

    @property
    def observed_iterations(self) -> int:
        return sum(last - first + 1 for first, last in self.observed)

    def has_gap(self, *kinds: GapKind) -> bool:
        return any(gap.kind in kinds for gap in self.gaps)
