"""A custom Function whose backward is not the derivative of its forward."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.outcomes import experiments_of, was_checked
from gradscope.diagnose.phrases import listed
from gradscope.diagnose.suspicions import Excuse, Rule, Suspicion, Verdict
from gradscope.findings import Check, Finding, Site
from gradscope.record.experiments import FunctionTest, GradientTest
from gradscope.record.places import Span
from gradscope.source.files import FUNCTIONS, span_of, targets_of

TOPIC, SECOND_TOPIC = "custom backward", "second derivatives"
_LEAST_ERROR = 1e-3
_NOISE_MARGIN = 5
_MOST_NOISE = 0.12
_APPROXIMATION = 5e-3  # such as the tanh form of GELU's derivative
_LOSSY_APPROXIMATION = 0.1


@dataclass(frozen=True)
class WrongGradients:
    test: FunctionTest
    wrong: list[GradientTest]


def _disagrees(gradient: GradientTest) -> bool:
    if gradient.ignores_incoming or gradient.flat:
        return gradient.error > _LEAST_ERROR
    return gradient.error > max(_NOISE_MARGIN * gradient.noise, _LEAST_ERROR)


def _is_unclear(gradient: GradientTest) -> bool:
    return gradient.error > _LEAST_ERROR and gradient.noise > _MOST_NOISE and not _disagrees(gradient)


def _is_step_function(test: FunctionTest, gradient: GradientTest) -> bool:
    """Whether the forward, as far as this gradient is concerned, is piecewise constant."""
    if test.is_quantizer or any(other.flat and not other.absent for other in test.gradients):
        return True
    if test.rounds_to_half:  # that makes steps too, but fine ones along a slope
        return False
    stepwise = [other for other in test.gradients if other.stepwise]
    # The learned scale of a quantizer has a smooth derivative, which the surrogate replaces as well.
    return any(other.noise > _MOST_NOISE or not gradient.stepwise for other in stepwise)


def _purpose(test: FunctionTest, gradient: GradientTest) -> str:
    """Why a gradient that is not the derivative is meant so; empty if nothing shows that."""
    if gradient.ignores_incoming:
        return "it adds a gradient of its own" if test.is_identity and gradient.flat else ""
    if test.is_identity:
        return "its forward is the identity, as in gradient reversal or scaling"
    is_misplaced = gradient.swapped_with is not None or any(
        other.swapped_with == gradient.position for other in test.gradients
    )
    if is_misplaced:
        return ""
    if _is_step_function(test, gradient):
        return "its forward is piecewise constant, so this is a surrogate gradient"
    if gradient.passes_incoming and gradient.factor is None:
        return "it passes the gradient straight through"
    if gradient.clips_incoming:
        return "it clips the gradient"
    return ""


def _excuse(test: FunctionTest, gradient: GradientTest) -> Excuse | None:
    if purpose := _purpose(test, gradient):
        return Excuse("dismissed", purpose)
    if gradient.absent and test.order == 1 and gradient.swapped_with is None:
        return Excuse("note", "returning None is also the way to stop a gradient on purpose")
    if gradient.error < _APPROXIMATION:
        return Excuse("note", "an approximation of the derivative would differ by as much")
    if gradient.error < _LOSSY_APPROXIMATION and test.saves_compressed:
        return Excuse("note", "it saves its tensors in a narrower type, which makes its gradient approximate")
    if gradient.error < _LOSSY_APPROXIMATION and test.runs_callable:
        return Excuse("note", "it runs a function that it is given, as a solver with a tolerance does")
    return None


def _tests(evidence: Evidence, order: int) -> list[FunctionTest]:
    tests = experiments_of(evidence).functions
    inexact = {test.name for test in tests if test.order < order and any(map(_disagrees, test.gradients))}
    return [test for test in tests if test.order == order and test.name not in inexact]


def _suspicions(evidence: Evidence, order: int) -> Iterator[Suspicion[WrongGradients]]:
    """The gravest for each Function."""
    found: dict[str, list[Suspicion[WrongGradients]]] = {}
    for test in _tests(evidence, order):
        by_excuse: dict[Excuse | None, list[GradientTest]] = {}
        for gradient in test.gradients:
            if _disagrees(gradient) or (_is_unclear(gradient) and _purpose(test, gradient)):
                by_excuse.setdefault(_excuse(test, gradient), []).append(gradient)
        for excuse, wrong in by_excuse.items():
            span, excuses = test.backward or evidence.span(test.stack), [excuse] if excuse else []
            suspicion = Suspicion(WrongGradients(test, wrong), span, iteration=test.iteration, excuses=excuses)
            found.setdefault(test.name, []).append(suspicion)
    for suspicions in found.values():
        yield min(suspicions, key=lambda one: [excuse.outcome == "dismissed" for excuse in one.excuses])


def _name_of(test: FunctionTest, position: int) -> str:
    name = next((gradient.name for gradient in test.gradients if gradient.position == position), "")
    return f"`{name}`" if name else f"argument {position + 1}"


def _account(test: FunctionTest, gradient: GradientTest) -> tuple[str, str]:
    """How the gradient is wrong, and what to do about it."""
    name = _name_of(test, gradient.position)
    if test.order == 2:
        return "is wrong when it is differentiated again", (
            "save only inputs and outputs with `ctx.save_for_backward`, and compute everything else from them in"
            " backward, with torch operations: what forward computed on the way has no graph"
        )
    if gradient.ignores_incoming:
        return "ignores the incoming gradient", "multiply by the gradient that backward is given (the chain rule)"
    if gradient.swapped_with is not None:
        other = _name_of(test, gradient.swapped_with)
        return f"is returned in the place of {other}", "return the gradients in the order of forward's arguments"
    if gradient.absent:
        return "is None or zero, though the output depends on it", f"if {name} should learn, return its gradient"
    if gradient.transposed:
        return "is transposed", f"transpose the gradient of {name}: swap the operands of its matrix product"
    if gradient.factor is not None and abs(gradient.factor + 1) < max(gradient.noise, _LEAST_ERROR):
        return "has the wrong sign", f"negate the gradient of {name}"
    if gradient.factor:
        remedy = f"look for a constant of forward that backward lacks: on these inputs it is {1 / gradient.factor:.3g}"
        return f"is {gradient.factor:.3g} times the true one", remedy
    if gradient.nonlinear:
        remedy = "compute the derivative from the saved tensors alone, and multiply the incoming gradient by it"
        return "is not linear in the incoming gradient", remedy
    remedy = (
        f"derive the gradient of {name} again, through every use that forward makes of it, also in a mean or a norm;"
        " `torch.autograd.gradcheck` tests the result"
    )
    return f"is off by {gradient.error:.1%}: a term is missing or wrong", remedy


def _returned(evidence: Evidence, test: FunctionTest, position: int) -> tuple[Span | None, Span | None]:
    """Where backward returns an input's gradient, and where it computes it if that is another statement."""
    start = test.backward
    if start is None:
        return None, None
    methods = [node for node in ast.walk(evidence.source.tree(start.file)) if isinstance(node, FUNCTIONS)]
    later = [method for method in methods if method.lineno >= start.line and method.name == start.function]
    method = min(later, key=lambda method: method.lineno, default=None)
    own = [node for node in ast.walk(method or ast.Pass()) if evidence.source.enclosing(node, *FUNCTIONS) is method]
    results = [node.value for node in own if isinstance(node, ast.Return) and node.value is not None]
    if not results:
        return start, None
    result = max(results, key=lambda node: node.lineno)
    if isinstance(result, ast.Tuple) and position < len(result.elts):
        result = result.elts[position]
    assignments = [
        node
        for node in own
        if isinstance(node, ast.stmt) and any(ast.unparse(name) == ast.unparse(result) for name in targets_of(node))
    ]
    last = max(assignments, key=lambda node: node.lineno, default=None)
    return span_of(result, start), span_of(last, start) if last else None


def _describe(evidence: Evidence, verdict: Verdict[WrongGradients]) -> Finding:
    test, wrong = verdict.details.test, verdict.details.wrong
    first = min(wrong, key=lambda gradient: gradient.absent and gradient.swapped_with is None)
    name, (how, remedy) = _name_of(test, first.position), _account(test, first)
    applied = evidence.site(test.stack, f"`{test.name}` is applied here", "used")
    returned, computed = _returned(evidence, test, first.position)
    cause, sites = applied, some()
    if returned is not None:
        cause = Site(returned, f"the gradient of {name}", "backward")
        sites = some(evidence.site(None, "computed here", "made", span=computed), applied)
    notes = [f"against central differences, the error is {first.error:.2g} and the noise {first.noise:.1g}"]
    notes += [
        f"the gradient of {_name_of(test, other.position)} {_account(test, other)[0]}"
        for other in wrong
        if other is not first
    ]
    right = [one for one in test.gradients if not (_disagrees(one) or _is_unclear(one))]
    if right:
        notes.append(f"it is right for {' and '.join(_name_of(test, one.position) for one in right)}")
    if test.order == 2:
        notes.append("the first derivative is right, but the program calls backward with create_graph=True")
    return Finding(
        verdict.code,
        verdict.severity,
        f"in `{test.name}.backward`, the gradient of {name} {how}",
        cause,
        sites,
        gather(test.name, (gradient.name for gradient in wrong)),
        remedy,
        tuple(notes),
    )


def summarize(evidence: Evidence, order: int) -> Check:
    topic, tests = (TOPIC, SECOND_TOPIC)[order - 1], _tests(evidence, order)
    suspicions = {suspicion.details.test.name: suspicion for suspicion in _suspicions(evidence, order)}
    failed, unclear, deliberate, right = [], [], [], []
    for name in dict.fromkeys(test.name for test in tests):
        suspicion = suspicions.get(name)
        if suspicion and not suspicion.excuses:
            failed.append(f"`{name}` disagrees with its numerical derivative")
        elif suspicion and suspicion.excuses[0].outcome == "dismissed":
            deliberate.append(f"`{name}` differs on purpose: {suspicion.excuses[0].reason}")
        elif suspicion:
            unclear.append(f"`{name}` differs, but {suspicion.excuses[0].reason}")
        elif problem := _problem([test for test in tests if test.name == name]):
            unclear.append(f"`{name}`: {problem}")
        else:
            right.append(name)
    agreeing = []
    if right:
        noise = max(one.noise for test in tests if test.name in right for one in test.gradients if not _is_unclear(one))
        agree = "agrees with its numerical derivative" if len(right) == 1 else "agree with their numerical derivatives"
        coarse = f", within a noise of {noise:.0%}" if noise > _APPROXIMATION else ""
        agreeing.append(f"{listed(right, 6)} {agree}{coarse}")
    detail = "\n".join([*failed, *unclear, *agreeing, *deliberate])
    if failed:
        return Check(topic, "failed", detail)
    if unclear:
        return Check(topic, "inconclusive", detail)
    if right:
        return Check(topic, "passed", detail)
    nothing = "no gradient passed through a custom Function" if order == 1 else "none is taken of a custom Function"
    return Check(topic, "not applicable", detail or nothing)


def _problem(tests: list[FunctionTest]) -> str:
    """Why none of a Function's tests is clear; empty if one is."""
    problems = []
    for test in tests:
        noisy = [_name_of(test, gradient.position) for gradient in test.gradients if _is_unclear(gradient)]
        if test.problem:
            problems.append(test.problem)
        elif noisy:
            problems.append(f"the numerical derivative for {noisy[0]} is too noisy")
        elif test.untested_inputs:
            problems.append(f"its first {len(test.gradients)} inputs agree, and the others were not tested")
        else:
            return ""
    return problems[0]


RULES = (
    Rule(
        "custom-function",
        "wrong-backward",
        "a backward that is not the derivative of its forward",
        TOPIC,
        lambda evidence: _suspicions(evidence, 1),
        _describe,
        applies=was_checked,
    ),
    Rule(
        "custom-function",
        "wrong-second-derivative",
        "a backward whose own derivative is wrong",
        SECOND_TOPIC,
        lambda evidence: _suspicions(evidence, 2),
        _describe,
        applies=was_checked,
    ),
)
