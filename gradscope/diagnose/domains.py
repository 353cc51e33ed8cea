"""Where operations and their derivatives stop being finite, and what to do about each."""

from __future__ import annotations

from gradscope.record.facts import Operand

_POSITIVE = "keep its argument above zero: add a small epsilon inside the call, or clamp(min=1e-8) first"
_INSIDE = "clamp its argument strictly inside the range: `clamp(-1 + 1e-6, 1 - 1e-6)`"
_DIVISOR = "keep the divisor away from zero: add a small epsilon to it, or clamp(min=1e-8)"
_MASKED = "leave at least one position of each row unmasked, or mask with a large finite number"
_SPREAD = "compute `(x.var(...) + 1e-8).sqrt()`, and make sure that there is more than one value"
_DEGENERATE = "the vectors have no derivative where two values are equal: add small distinct numbers to the diagonal"
ADVICE = {
    "sqrt": _POSITIVE, "rsqrt": _POSITIVE, "pow": _POSITIVE, "log2": _POSITIVE, "log10": _POSITIVE, "log1p": _POSITIVE,
    "log": f"{_POSITIVE}; after softmax or sigmoid use log_softmax or logsigmoid",
    "exp": "bound its argument with clamp, or use logsumexp, softplus or log_softmax; check the scale of the inputs",
    "acos": _INSIDE, "asin": _INSIDE, "atanh": _INSIDE, "div": _DIVISOR, "reciprocal": _DIVISOR,
    "softmax": _MASKED, "log_softmax": _MASKED, "logsumexp": _MASKED, "std": _SPREAD, "var": _SPREAD,
    "linalg_eigh": _DEGENERATE, "linalg_eig": _DEGENERATE, "linalg_svd": _DEGENERATE,
    "atan2": "keep the point away from the origin: add a small epsilon to one coordinate",
    "mean": "the mean of an empty selection is NaN: skip it, or divide a sum by count.clamp(min=1)",
}  # fmt: skip
GENERAL_ADVICE = (
    "look at this operation's operands; if they grow from step to step, lower the learning rate or clip the gradients"
)


def is_bad(operand: Operand) -> bool:
    return bool(operand.nan or operand.positive_inf or operand.negative_inf)


def violation(op: str, operands: list[Operand]) -> str | None:
    """How finite operands made this operation's result NaN or inf."""
    slots = {operand.slot: operand for operand in operands}
    argument, other = slots.get("self"), slots.get("other")
    if op == "div":
        return "the divisor is 0" if other and other.zeros else None
    if argument is None or argument.lowest is None or argument.highest is None:
        return None
    if op in ("log", "log2", "log10") and argument.lowest <= 0:
        return f"its argument is {argument.lowest:.3g}"
    if op == "log1p" and argument.lowest <= -1:
        return f"its argument is {argument.lowest:.3g}"
    reach = max(-argument.lowest, argument.highest)
    if (op in ("acos", "asin") and reach > 1) or (op == "atanh" and reach >= 1):
        return f"its argument reaches {reach:.9g}"
    exponent = slots["exponent"].lowest if "exponent" in slots else None
    if op == "pow" and exponent is not None:
        if argument.lowest < 0 and exponent != int(exponent):
            return f"a negative number, {argument.lowest:.3g}, is raised to the power {exponent:.3g}"
        if argument.zeros and exponent < 0:
            return "0 is raised to a negative power"
    return None


def outcome(op: str, result: Operand) -> str:
    """What is known of an operation whose result is bad."""
    if op in ("sqrt", "rsqrt") and result.nan:
        return "its argument is negative"
    if op in ("rsqrt", "reciprocal"):
        return "its argument is 0"
    if op in ("softmax", "log_softmax") and result.nan:
        return "a row has no finite score"
    if result.nan:
        return f"{result.nan} of its {result.elements} values are NaN"
    return "it overflows"


def singularity(op: str, operands: list[Operand]) -> str:
    """Why this operation's derivative is not finite where its value is."""
    zero = next((operand for operand in operands if operand.zeros and operand.slot != "exponent"), None)
    if op in ("acos", "asin", "atanh", "acosh"):
        return "its argument is exactly 1 or -1, where the slope is infinite"
    if op == "std" and zero:
        return "all the values are equal, and the slope is infinite there"
    if zero and (op in ADVICE or "norm" in op or "dist" in op):
        return f"its argument is 0 in {zero.zeros} of {zero.elements} places, where the slope is infinite"
    return "its derivative is not finite at these values"
