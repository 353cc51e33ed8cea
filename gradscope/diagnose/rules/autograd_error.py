"""An error from autograd that no other rule knows."""

from __future__ import annotations

import re

from gradscope.diagnose import graphs
from gradscope.diagnose.evidence import Evidence, gather, some
from gradscope.diagnose.phrases import first_sentence
from gradscope.findings import Finding, Highlight
from gradscope.record.facts import Failure
from gradscope.record.graph import Graph, Node

_ABOUT_AUTOGRAD = re.compile(r"requires?[ _]grad|gradients|autograd|differentia")


def explain(evidence: Evidence, failure: Failure) -> Finding | None:
    graph = evidence.graph(failure.backward)
    said = first_sentence(failure.message)
    if graph is None or failure.node is None:
        if not (_ABOUT_AUTOGRAD.search(failure.message) and (failure.operands or graph)):
            return None
        made = next((one.made for one in failure.operands if one.made is not None), None)
        return Finding(
            "autograd-error",
            "error",
            f"autograd refuses this call: {said}",
            evidence.site(failure.stack, "raised here", "used"),
            some(evidence.site(made, "its tensor is made here", "made")),
            gather(evidence.names_at(failure.stack)),
            "only leaves of a floating-point type can have requires_grad set; detach a computed tensor first"
            if failure.op.startswith("requires_grad")
            else "gradscope has no rule for this error; torch's message above says what it needs",
        )
    node = graph.nodes[failure.node]
    if first := _forward_of(graph, failure.message):
        op = graphs.spoken(first.op)
        return Finding(
            "autograd-error",
            "error",
            f"torch has no second derivative for `{op}`",
            evidence.site(first.stack, "this is differentiated twice", "made"),
            some(
                evidence.site(node.stack, "once here, with create_graph=True", "backward"),
                evidence.site(failure.stack, "and again here", "needed"),
            ),
            gather(evidence.names_at(first.stack)),
            "run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
            if "attention" in op
            else "write it with elementary operations, which can be differentiated any number of times",
            excerpt=evidence.excerpt(failure.backward, Highlight(failure.node, "failing", failure.error)),
        )
    op = graphs.spoken(node.op)
    forward = evidence.site(node.stack, "the node that failed was made here", "made")
    raised = evidence.site(failure.raised_at, "backward ran this code, which raised", "used")
    needed = evidence.site(failure.stack, "its backward ran here", "needed")
    cause = raised or forward or needed
    return Finding(
        "autograd-error",
        "error",
        f"the backward of `{op}` failed: {said}",
        cause,
        tuple(site for site in some(forward, needed) if site is not cause),
        gather(evidence.names_at(failure.raised_at), evidence.names_at(node.stack)),
        "torch has no derivative for this: use another operation, or detach the argument that needs none"
        if "not implemented" in failure.message
        else "gradscope has no rule for this error; look at the operands of the marked line",
        excerpt=evidence.excerpt(failure.backward, Highlight(failure.node, "failing", failure.error)),
    )


def _forward_of(graph: Graph, message: str) -> Node | None:
    """When the missing derivative is that of a backward formula, the latest node of the operation that it is for."""
    formula = re.search(r"(\w+)_backward'? is not implemented", message)
    wanted = formula and f"{formula[1].replace('_', '')}backward"
    nodes = [one for one in graph.nodes if one.op.rstrip("0123").lower() == wanted]
    return max(nodes, key=lambda one: one.order, default=None)
