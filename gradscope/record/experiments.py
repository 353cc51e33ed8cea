"""What the experiments of `gradscope check` measured. Whether a result is a fault is for a rule to say."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gradscope.record.graph import ParameterId, Shape
from gradscope.record.places import Span, StackId

ExperimentName = Literal["functions", "causality", "samples", "terms"]
AxisEvidence = Literal["loader", "index", "sequence", "targets", "convolution"]


class Obstacle(Struct, frozen=True):
    """Why an experiment could not be done."""

    experiment: ExperimentName
    reason: str
    backward: StackId | None = None  # the call that it was tried at


class GradientTest(Struct, omit_defaults=True):
    """The gradient of one input of a Function, against central differences. Errors are relative."""

    position: int  # among the arguments of `apply`
    name: str = ""
    error: float = 0.0
    noise: float = 0.0  # of the measurement itself; 1 when nothing could be measured
    factor: float | None = None  # the gradient is this multiple of the true one
    swapped_with: int | None = None  # the true gradient was returned at that position
    transposed: bool = False
    flat: bool = False  # no step changed the output
    stepwise: bool = False  # small steps leave most of the output as it is, and large ones do not
    absent: bool = False  # backward returned None or zeros
    ignores_incoming: bool = False  # it is the same whatever gradient comes in
    passes_incoming: bool = False  # it is the incoming gradient itself
    clips_incoming: bool = False
    nonlinear: bool = False  # in the incoming gradient


class FunctionTest(Struct, omit_defaults=True):
    """One call of a custom Function, repeated on copies of its inputs."""

    name: str
    stack: StackId  # where it was applied
    iteration: int
    backward: Span | None = None  # None in a library
    order: int = 1  # of the derivative
    gradients: list[GradientTest] = []
    untested_inputs: int = 0
    problem: str = ""  # why there are no gradients
    is_identity: bool = False  # its output equals an input
    is_quantizer: bool = False  # its output has far fewer distinct values than its input
    rounds_to_half: bool = False  # its output is in half precision, whatever its type
    saves_compressed: bool = False  # it saves a tensor in a narrower type than its inputs have
    runs_callable: bool = False  # it is given a module or a function, as a solver is


class Passage(Struct, omit_defaults=True):
    """The operation through which a change reached elements of another position or sample."""

    stack: StackId
    op: str
    input_shape: Shape = ()
    output_shape: Shape = ()
    on_pairs: bool = False  # its input is a table that scores each sample against each other
    prepared: StackId | None = None  # an operation before it that changed the length of the sequence
    tiled_by: tuple[StackId, str] | None = None  # an operation before it that laid whole batches end to end


class CausalityTest(Struct, omit_defaults=True):
    """An input that the targets repeat, changed from one position on."""

    loss: StackId
    input: StackId  # where the input is first used
    iteration: int
    shift: int  # the target at position t is the input at t + shift
    is_tokens: bool
    position: int  # the first that was changed
    length: int
    time_axis: int = 1  # of the input
    share: float = 0.0  # the largest change of an earlier prediction, over the largest change of any
    leak: Passage | None = None
    reaches_far: bool = False  # the operation lets in more than the next position
    is_summary: bool = False  # the operation reduces the whole sequence to one value
    has_latent: bool = False  # the prediction uses a draw from a normal distribution
    misaligned: bool = False  # the model is causal, but a prediction is scored against an input that it has seen
    reads_past: bool = False  # measured only without a shift
    reads_own: bool = False  # a prediction depends on the input at its own position; likewise


class AxisTest(Struct, omit_defaults=True):
    axis: int
    mixing: Passage | None = None
    arrives_on: tuple[int, ...] = ()  # the axes of the prediction on which a sample's change stays at its index


class SampleTest(Struct, omit_defaults=True):
    """One sample of an input was changed, and then all the others."""

    loss: StackId
    iteration: int
    shape: Shape  # of the input
    evidence: AxisEvidence
    axes: list[AxisTest]  # that may hold the samples; only the independent one, if there is one
    has_batch_norm: bool = False  # its statistics were held fixed


class TermGradient(Struct):
    stack: StackId  # of the operation that made the term
    name: str
    norms: dict[ParameterId, float]  # of its gradient, with its weight in the loss


class TermTest(Struct, omit_defaults=True):
    """The terms of one loss, each backpropagated alone."""

    backward: StackId
    iteration: int
    terms: list[TermGradient]
    cosines: list[tuple[int, int, float]] = []  # for the pairs of terms that share a parameter
    untested_terms: int = 0


class Experiments(Struct, omit_defaults=True):
    functions: list[FunctionTest] = []
    causality: list[CausalityTest] = []
    samples: list[SampleTest] = []
    terms: list[TermTest] = []
    obstacles: list[Obstacle] = []
    losses_with_targets: int = 0  # that were examined
    reconstructions: int = 0  # those of them whose target is a floating-point input
