"""Records and findings made by hand, so that rendering is tested without torch."""

from dataclasses import replace

from gradscope.findings import Annotation, Finding, GraphExcerpt, Highlight, Report, Site
from gradscope.record.gaps import Gap
from gradscope.record.graph import Backward, Graph, Node, Saved
from gradscope.record.model import Process, Record
from gradscope.record.places import Span, Stack
from gradscope.record.training import Optimizer, Parameter, Sample

FILE = "/project/train.py"
SOURCE = """\
PASSWORD = "on a line that no node comes from"
def forward(self, x, hidden):
    out, hidden = self.lstm(x, hidden)
    return self.head(out), hidden
for batch in batches:
    output, hidden = model(batch, hidden)
    loss = criterion(output, target)
    loss.backward()
    x = block(x)
    h = torch.tanh(cell(h) + x)
    total += loss
"""
HOSTILE = '<b>[red]x[/red] &lt; "\\N\\" </script><img src=x>\x1b[2J\x00\ud800'


def span(text: str, source: str = SOURCE, file: str = FILE) -> Span:
    """The last occurrence of `text` in `source`."""
    start = source.rindex(text)
    before, through = source[:start].split("\n"), source[: start + len(text)].split("\n")
    return Span(file, len(before), len(through), *(len(lines[-1].encode()) for lines in (before, through)))


class Builder:
    """Builds a record's graphs one call at a time."""

    def __init__(self) -> None:
        versions = {"gradscope": "0.1.0", "torch": "2.13.0"}
        process = Process(command=("train.py",), directory="/project", versions=versions)
        self.record = Record(process=process, sources={FILE: SOURCE})
        self.nodes: list[Node] = []
        self._stacks: dict[tuple[str, str], int] = {}
        self._leaves: dict[str, int] = {}

    def stack(self, code: str, module: str = "") -> int:
        if (code, module) not in self._stacks:
            self._stacks[code, module] = len(self.record.stacks)
            outer = (span("model(batch, hidden)"),) if module else ()
            self.record.stacks.append(Stack((*outer, span(code)), module))
        return self._stacks[code, module]

    def leaf(self, name: str) -> int:
        if name not in self._leaves:
            names = [parameter.name for parameter in self.record.parameters]
            if name not in names:
                names.append(name)
                self.record.parameters.append(Parameter(name, (8, 8), declared=True))
            self._leaves[name] = len(self.nodes)
            self.nodes.append(Node("AccumulateGrad", self.stack("block(x)"), parameter=names.index(name)))
        return self._leaves[name]

    def call(self, op: str, code: str, *inputs: int, module: str = "", age: int = 0, shape=(4, 8)) -> int:
        saved = (Saved("self", shape, 128),)
        self.nodes.append(Node(op, self.stack(code, module), inputs, shape, len(self.nodes), age, saved=saved))
        return len(self.nodes) - 1

    def linear(self, module: str, *inputs: int, code: str = "block(x)", **options) -> int:
        return self.call("AddmmBackward0", code, *inputs, self.leaf(f"{module}.weight"), module=module, **options)

    def backward(self, root: int, iteration: int = 1, code: str = "loss.backward()") -> Graph:
        graph = Graph(self.nodes, (root,))
        self.record.backwards.append(Backward(self.stack(code), iteration, "backward", len(self.record.graphs)))
        self.record.graphs.append(graph)
        self.record.iterations = iteration
        self.record.nodes += len(self.nodes)
        self.nodes, self._leaves = [], {}
        return graph

    def loss(self, source: int) -> int:
        return self.call("MseLossBackward0", "criterion(output, target)", source, shape=())


def report_of(record: Record, *findings: Finding, **options) -> Report:
    return Report((record,), findings, **{"exit_status": 0, **options})


def finding_with(story: GraphExcerpt | None = None, **fields) -> Finding:
    return replace(Finding("nonfinite", "error", "something is wrong", None, excerpt=story), **fields)


def stale_report() -> Report:
    builder = Builder()
    lstm = {"code": "self.lstm(x, hidden)", "module": "model.lstm"}
    first = builder.call("LstmBackward0", lstm["code"], builder.leaf("model.lstm.weight"), module=lstm["module"])
    builder.backward(builder.loss(builder.linear("model.head", first, code="self.head(out)")), 1)
    weight = builder.leaf("model.lstm.weight")
    old = builder.call("LstmBackward0", lstm["code"], weight, module=lstm["module"], age=1)
    new = builder.call("LstmBackward0", lstm["code"], old, weight, module=lstm["module"])
    graph = builder.backward(builder.loss(builder.linear("model.head", new, code="self.head(out)")), 2)

    record = builder.record
    record.optimizers.append(Optimizer("optimizer", "SGD", 0))
    record.parameters[0].gradients, record.parameters[0].optimizers, record.parameters[0].moved = 1, (0,), True
    record.samples = [Sample(step, 10 * step, 4096 * step, 1 / step, {"model.lstm": 0.5}) for step in (1, 2)]
    carried = Span(FILE, 6, 6, 34, 40)
    finding = Finding(
        "stale-graph",
        "error",
        "iteration 2 backpropagates into the graph of iteration 1, which is already freed",
        Site(carried, "`hidden` carries iteration 1's graph in here", "entered"),
        (
            Site(span(lstm["code"]), "made here by `model.lstm`; 1 node survives", "made", 1),
            Site(span("loss.backward()"), "freed here", "freed", 1),
            Site(span("loss.backward()"), "needed again here", "needed", 2),
        ),
        names=("hidden",),
        remedy="cut the history between batches: `hidden = tuple(h.detach() for h in hidden)`",
        notes=("retain_graph=True would keep every batch's graph alive",),
        iteration=2,
        excerpt=GraphExcerpt(graph, 2, {old: "iteration 1"}, (Highlight(old, "failing", "already freed"),)),
    )
    return report_of(record, finding, exit_status=1)


def blocks_record(layers: int) -> Record:
    """A stack of equal residual blocks."""
    builder = Builder()
    x = builder.linear("model.embed")
    for layer in range(layers):
        block = f"model.layers.{layer}"
        inner = builder.linear(f"{block}.down", builder.linear(f"{block}.up", x, shape=(4, 32)))
        x = builder.call("AddBackward0", "block(x)", x, inner, module=block)
    builder.backward(builder.loss(builder.linear("model.head", x, code="self.head(out)")))
    return builder.record


def unrolled_record(steps: int) -> Record:
    builder = Builder()
    h = builder.linear("model.embed")
    for _ in range(steps):
        h = builder.call("TanhBackward0", "torch.tanh(cell(h) + x)", builder.linear("model.cell", h, code="cell(h)"))
    builder.backward(builder.loss(h))
    return builder.record


def hostile_report() -> Report:
    """Markup and control characters in every text that comes from the user."""
    builder = Builder()
    inner = builder.linear(f"{HOSTILE}.inner")
    graph = builder.backward(builder.call(HOSTILE, "block(x)", inner, module=HOSTILE))
    record = builder.record
    record.sources[FILE] = SOURCE.replace("block(x)", HOSTILE)
    record.process.command = (HOSTILE,)
    record.gaps.append(Gap("torch-feature", message=HOSTILE))
    record.samples = [Sample(1, gradient_norms={HOSTILE: 1.0})]
    site = Site(Span(FILE, 9, 9), HOSTILE, "made")
    aside = Annotation("cut", HOSTILE, site.span, inner, HOSTILE)
    story = GraphExcerpt(graph, 1, {inner: HOSTILE}, (Highlight(inner, "failing", HOSTILE),), (aside,))
    return report_of(record, finding_with(story, title=HOSTILE, cause=site, remedy=HOSTILE, notes=("```", HOSTILE)))
