"""Where operations and their derivatives stop being finite, and what to do about each."""

from __future__ import annotations

from gradscope.findings import Inference
from gradscope.record.facts import Operand
from gradscope.remedies import Remedy
from gradscope.remedies.paths import ClampInside, KeepPositive

LOGARITHMS = ("log", "log2", "log10")
SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
# With a finite mask, a row that is wholly masked attends to every position, and so to the future.
MASKED_ROW = (
    "leave at least one position of each row unmasked: a causal mask must keep its diagonal."
    " Only for rows of padding, mask with a large finite number instead"
)
EMPTY_MEAN = "the mean of an empty selection is NaN: skip it, or divide a sum by count.clamp(min=1)"
UNKNOWN = Inference(
    "the cause is not known: print the operands of this line in that iteration. If they are huge, scale the data,"
    " or lower the learning rate; in float16, values above 65504 overflow"
)
_DIVISOR = "keep the divisor away from zero: add a small epsilon to it, or clamp(min=1e-8) one that is never negative"
_DEGENERATE = "the vectors have no derivative where two values are equal: add small distinct numbers to the diagonal"
_ONE_VALUE = "the spread of a single value is NaN: skip this step when there is only one, or pass correction=0"
_EQUAL_VALUES = "compute `(x.var(...) + 1e-8).sqrt()`, whose derivative stays finite when all values are equal"
_ADVICE: dict[str, Remedy | str] = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", *LOGARITHMS), KeepPositive("")),
    **dict.fromkeys(("acos", "asin", "atanh"), ClampInside("")),
    **dict.fromkeys(("div", "reciprocal"), _DIVISOR),
    **dict.fromkeys(("std", "var"), _ONE_VALUE),
    **dict.fromkeys(("linalg_eigh", "linalg_eig", "linalg_svd"), _DEGENERATE),
    "log1p": "keep its argument above -1: apply .clamp(min=-1 + 1e-6) to it inside the call",
    "acosh": "keep its argument above 1: apply .clamp(min=1 + 1e-6) to it inside the call",
    "logit": "keep its argument strictly between 0 and 1: pass eps=1e-6",
    "exp": "bound its argument with clamp, or use logsumexp, softplus or log_softmax; check the scale of the inputs",
    "atan2": "keep the point away from the origin: add a small epsilon to one coordinate",
    "mean": EMPTY_MEAN,
    "nll_loss": "skip a batch whose targets are all ignore_index, or use reduction='sum' and divide by a count"
    " that is at least 1",
}


def advice_for(op: str, in_backward: bool = False) -> Remedy | str:
    """How to keep an operation's result finite, or with `in_backward` its derivative."""
    if in_backward and op == "std":
        return _EQUAL_VALUES
    return _ADVICE.get(op.removesuffix("2d").removesuffix("2_d"), UNKNOWN)


def has_domain(op: str) -> bool:
    """Whether an operation can fail on operands of ordinary size."""
    return advice_for(op) is not UNKNOWN


def is_bad(operand: Operand) -> bool:
    return bool(operand.nan or operand.positive_inf or operand.negative_inf)


def violation(op: str, operands: list[Operand]) -> str | None:
    """How finite operands made this operation's result NaN or inf."""
    slots = {operand.slot: operand for operand in operands}
    if op == "div" and "other" in slots and slots["other"].zeros:
        return "the divisor is 0"
    argument = slots.get("self")
    if argument is None or argument.lowest is None or argument.highest is None:
        return None
    if (op in LOGARITHMS and argument.lowest <= 0) or (op == "log1p" and argument.lowest <= -1):
        return f"its argument is {argument.lowest:.3g}"
    reach = max(-argument.lowest, argument.highest)
    if (op in ("acos", "asin") and reach > 1) or (op == "atanh" and reach >= 1):
        return f"its argument reaches {reach:.9g}"
    if op == "pow" and "exponent" in slots:
        return _bad_power(argument, slots["exponent"].lowest)
    return None


def has_no_targets(operands: list[Operand]) -> bool:
    """Whether the targets of an nll_loss have no weight in all. That holds too for a loss that is not reduced."""
    return any(operand.slot == "total_weight" and operand.zeros for operand in operands)


def _bad_power(base: Operand, exponent: float | None) -> str | None:
    if exponent is None or base.lowest is None:
        return None
    if base.lowest < 0 and exponent != int(exponent):
        return f"a negative number, {base.lowest:.3g}, is raised to the power {exponent:.3g}"
    if base.zeros and exponent < 0:
        return "0 is raised to a negative power"
    return None


def outcome(op: str, result: Operand) -> str:
    """What is known of an operation whose result is not finite."""
    if op in ("sqrt", "rsqrt") and result.nan:
        return "its argument is negative"
    if op in ("rsqrt", "reciprocal"):
        return "its argument is 0"
    if op in ("std", "var") and result.nan:
        return "it is taken over fewer than two values"
    if not result.nan:
        return "it overflows"
    if result.elements == 1:
        return "its result is NaN"
    return f"{result.nan} of its {result.elements} elements {'is' if result.nan == 1 else 'are'} NaN"


def singularity(op: str, operands: list[Operand]) -> str:
    """Why this operation's derivative is not finite where its value is."""
    zero = next((operand for operand in operands if operand.zeros and operand.slot != "exponent"), None)
    if op in ("acos", "asin", "atanh", "acosh"):
        return "its argument is exactly 1 or -1, where the derivative is infinite"
    if op == "std" and zero:
        return "all the values are equal, and the derivative is infinite there"
    if zero and (has_domain(op) or "norm" in op or "dist" in op):
        where = f" in {zero.zeros} of {zero.elements} elements" if zero.elements > 1 else ""
        return f"its argument is 0{where}, where the derivative is infinite"
    return "its derivative is not finite at these values"
