"""What the tracer records: iterations, nodes, places, and how little of a long run."""

import msgspec
import pytest
from programs import assert_explained, assert_quiet, programs, run

from gradscope.capture.options import TraceOptions
from gradscope.capture.stacks import calltree
from gradscope.capture.torchapi.internals import SAVED_DATA_IS_VISIBLE
from gradscope.record.references import check_references

LOOPS = """
=== two backward calls and two steps in a pass | 5
one, two = mlp(), mlp()
opts = sgd(one), sgd(two)
for _ in range(5):
    opts[0].zero_grad(); one(x).sum().backward(); opts[0].step()
    opts[1].zero_grad(); two(x).sum().backward(); opts[1].step()
=== epochs, batches and evaluation | 6
model = mlp()
opt = sgd(model)
for _ in range(2):
    for _ in range(3):
        opt.zero_grad(); model(x).sum().backward(); opt.step()
    model(x)
=== an unrolled cell | 3
cell = nn.RNNCell(4, 4)
for _ in range(3):
    h = x
    for _ in range(9):
        h = cell(x, h)
    h.sum().backward()
=== one loop after another | 7
model = mlp()
for _ in range(3):
    model(x).sum().backward()
for _ in range(4):
    model(x).sum().backward()
=== a closure that runs many times | 3
model = mlp()
opt = torch.optim.LBFGS(model.parameters(), max_iter=4)
def closure():
    opt.zero_grad()
    loss = model(x).square().sum()
    loss.backward()
    return loss
for _ in range(3):
    opt.step(closure)
=== steps with no backward | 4
model = mlp()
opt = sgd(model)
for _ in range(4):
    model[0].bias.grad = torch.ones(8)
    opt.step()
=== derivatives inside a pass | 2
model = mlp(3)
x.requires_grad_()
for _ in range(2):
    out = model(x)
    slopes = [torch.autograd.grad(out[:, i].sum(), x, create_graph=True)[0] for i in range(3)]
    sum(slopes).sum().backward()
"""


@pytest.mark.parametrize(("body", "expected"), programs(LOOPS))
def test_iterations(body, expected):
    assert run(body).record.iterations == int(expected[0])


def test_a_node_knows_its_operation_place_module_and_shape():
    result = run("model = mlp()\nloss = 2 * model(x).sum()\nloss.backward()")
    record = result.record
    check_references(record)
    nodes = record.graphs[record.backwards[0].graph].nodes
    tanh = next(node for node in nodes if node.op == "TanhBackward0")
    stack = record.stacks[tanh.stack]
    assert (stack.module, tanh.shape) == ("model.1", (6, 8))
    assert result.line(stack.span)[stack.span.column : stack.span.end_column] == "model(x)"
    assert [saved.size for saved in tanh.saved] in ([6 * 8 * 4], [0])
    assert record.nodes == len(nodes)
    assert {record.parameters[node.parameter].name for node in nodes if node.parameter is not None} == {
        f"model.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")
    }


def test_a_generator_is_placed_at_the_caller_that_resumed_it():
    result = run("""
        w = torch.ones(1, requires_grad=True)
        def values():
            while True:
                yield w.sin()
        stream = values()
        first = next(stream)
        second = next(stream)
        (first + second).backward()
    """)
    sines = [node for node in result.record.graphs[0].nodes if node.op == "SinBackward0"]
    callers = {result.line(result.record.stacks[node.stack].frames[0]).split()[0] for node in sines}
    assert callers == {"first", "second"}


def test_one_line_that_calls_by_turns_is_placed_at_each_callee():
    result = run("""
        model = nn.ModuleList([nn.Softsign(), nn.Softsign()])
        def first(t):
            return F.normalize(t)
        def second(t):
            return F.normalize(t)
        t = x.requires_grad_()
        for call in [first, second, *model] * 2:
            t = call(t)
        t.sum().backward()
    """)
    stacks = [result.record.stacks[node.stack] for node in result.record.graphs[0].nodes if node.op == "DivBackward0"]
    assert [stack.module or stack.span.function for stack in stacks] == ["model.1", "model.0", "second", "first"] * 2


def test_a_live_graph_gives_the_garbage_collector_nothing_to_follow():
    result = run("""
        import gc
        out = x.requires_grad_().sin()
        print(len(out.grad_fn.metadata), any(map(gc.is_tracked, out.grad_fn.metadata.values())))
    """)
    assert result.output == "1 False\n"


def test_a_fault_in_a_thread_is_explained():
    result = run("""
        from concurrent.futures import ThreadPoolExecutor
        def train():
            h = mlp()(x).exp()
            h += 1  # cause
            h.sum().backward()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train).result()
    """)
    assert_explained(result, "modified-inplace", "h")


@pytest.mark.parametrize("model", ["mlp()", "shared"])
def test_threads_that_train_side_by_side_are_quiet(model):
    result = run(f"""
        from concurrent.futures import ThreadPoolExecutor
        shared = mlp()
        def train(model):
            opt = sgd(model)
            for _ in range(100):
                loss = F.mse_loss(model(x), y)
                if model is shared:
                    loss.backward()
                else:
                    opt.zero_grad(); loss.backward(); opt.step()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(train, [{model} for _ in range(6)]))
    """)
    assert_quiet(result)


def test_the_observer_returns_after_a_step_that_raised():
    result = run("""
        table = nn.Embedding(3, 2, sparse=True)
        opt = torch.optim.Adam(table.parameters())
        table(torch.tensor([1])).sum().backward()
        try:
            opt.step()
        except RuntimeError:
            pass
        out = mlp()(x).detach()  # cause
        out.sum().backward()
    """)
    assert_explained(result, "graph-cut")


def test_a_long_run_keeps_its_first_and_last_iterations_and_little_else():
    loop = """
        w = torch.ones(4, requires_grad=True)
        opt = torch.optim.SGD([w], 1e-4)
        for step in range({}):
            t = torch.randn(1 + step % 37, 4).requires_grad_()
            opt.zero_grad(); (t @ w).sum().backward(); opt.step()
    """
    short, long = (run(loop.format(count), options=TraceOptions(keep_iterations=(77,))).record for count in (390, 1560))
    assert [call.iteration for call in long.backwards] == [1, 2, 3, 77, 1559, 1560]
    assert len(msgspec.json.encode(long)) < 1.3 * len(msgspec.json.encode(short))


REPEATED = """
=== copies of a model with many weights of one shape
model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(70)))
for _ in range(3 * COUNT):
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
=== caught errors whose messages vary
model = mlp()
for step in range(40 * COUNT):
    try:
        model(torch.ones(step + 2, 4)).backward(torch.ones(1))
    except RuntimeError:
        pass
"""


@pytest.mark.parametrize(("body", "_expected"), programs(REPEATED))
def test_the_tables_stop_growing(body, _expected):
    short, long = (run(body.replace("COUNT", count)).record for count in "24")
    check_references(long)
    assert len(long.parameters) == len(short.parameters)
    assert len(long.graphs) <= len(short.graphs) + 1  # gradients are measured once more as the calls double


def test_places_stay_right_when_the_call_tree_starts_anew(monkeypatch):
    monkeypatch.setattr(calltree, "MOST_CALLS", 10)
    result = run("""
        for step in range(20):
            h = mlp()(x).exp()
            if step == 19:
                h += 1  # cause
            h.sum().backward()
    """)
    assert_explained(result, "modified-inplace", "h")


@pytest.mark.parametrize(("last_cell", "iterations"), [("model(x).mean()", 5), ("model(x).mean().backward()", 6)])
def test_a_later_cell_is_an_iteration_only_if_it_trains(last_cell, iterations):
    result = run(f"""
        from programs import run_user_code
        model = mlp(); optimizer = sgd(model)
        loop = "for _ in range(5): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()"
        for name, cell in (("<cell 1>", loop), ("<cell 2>", {last_cell!r})):
            run_user_code(compile(cell, name, "exec"), globals())
    """)
    assert result.record.iterations == iterations


def test_what_a_library_builds_before_it_calls_the_model_belongs_to_that_iteration():
    result = run("""
        import sysconfig
        sampler = '''
        def sample(model, positions):
            for _ in range(5):
                positions = [position.detach().requires_grad_() for position in positions]
                energy = model(positions[0].exp())
                positions = torch.autograd.grad(energy, positions)
        '''
        exec(compile(sampler, sysconfig.get_path("purelib") + "/sampler.py", "exec"))
        sample(lambda spread: spread.sin().sum(), [torch.ones(3)])
    """)
    assert_quiet(result)
    assert result.record.iterations == 5
    assert {node.age for graph in result.record.graphs for node in graph.nodes} == {0}


def test_a_module_that_a_library_generates_is_not_the_users():
    result = run("""
        import importlib.util, tempfile
        with tempfile.NamedTemporaryFile("w", prefix="conv_", suffix=".py") as file:
            print("def propagate(values): return values.exp()", file=file, flush=True)
            spec = importlib.util.spec_from_file_location("conv", file.name)
            spec.loader.exec_module(generated := importlib.util.module_from_spec(spec))
            generated.propagate(mlp()(x)).sum().backward()
    """)
    assert len(result.record.sources) == 1


@pytest.mark.skipif(not SAVED_DATA_IS_VISIBLE, reason="torch hides the tensor, and this error gives no version")
def test_a_write_to_the_base_of_an_unbind_is_explained():
    result = run("""
        values = torch.ones(4, requires_grad=True) * 1
        first, second = values.unbind()[:2]
        loss = first * second
        values.mul_(2)  # cause
        loss.backward()
    """)
    assert_explained(result, "modified-inplace")


def test_a_graph_does_not_inherit_the_survivors_of_an_earlier_one_of_its_form():
    record = run("""
        weight, ready = nn.Parameter(torch.ones(())), []
        for step in range(9):
            while len(ready) < (2 if step == 0 else 1):
                ready.append(weight.exp())
            loss = ready.pop(0) * 2
            (loss + 1 if step else loss).backward()
            weight.grad = None
    """).record
    ages = {call.iteration: max(node.age for node in record.graphs[call.graph].nodes) for call in record.backwards}
    assert (ages[2], ages[9]) == (1, 0)
