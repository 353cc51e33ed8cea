"""Each way in which an observer could change a program: the traced run must print what the plain one prints."""

import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # its first import leaves cycles that hold the importing frames
from programs import programs, run

import gradscope
from gradscope.capture.hooks.dataflow import Dataflow
from gradscope.capture.torchapi import internals
from gradscope.process.tracebacks import hide_own_frames

PROGRAMS = """
=== the same bits and random numbers
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(4):
    opt.zero_grad(); model(torch.randn(6, 4)).square().sqrt().mean().backward(); opt.step()
print([t.tolist() for t in model.state_dict().values()], torch.rand(1).item())
=== the version check stays on
h = mlp()(x).exp()
h += 1
try:
    h.sum().backward()
except RuntimeError as error:
    print(error)
=== a dict from locals() is left alone
def build(width):
    arguments = locals()
    model = nn.Linear(4, width)
    model(x).sum().backward()
    return sorted(arguments)
def loop(a, b):
    model = nn.Linear(4, 1)
    for name, value in vars().items():
        if name != "model":
            model(value).sum().backward()
print(build(2), loop(x, x))
=== the search for names runs no property, proxy or metaclass
class Loud(type):
    def __getattribute__(cls, name):
        print("class", name)
        return super().__getattribute__(name)
class Lazy(metaclass=Loud):
    __dict__ = property(lambda self: print("__dict__") or {})
    __class__ = property(lambda self: print("__class__") or Lazy)
    weights = property(lambda self: print("weights"))
    def __getattr__(self, name):
        print(name)
class Watched(nn.Linear):
    def __getattribute__(self, name):
        reads.append(name)
        return super().__getattribute__(name)
class Tagged(torch.Tensor):
    requires_grad = property(lambda self: print("requires_grad"))
    grad_fn = property(lambda self: print("grad_fn"))
reads = []
lazy, unused, model, total = Lazy(), Watched(1, 1), mlp(), 0
model.extra = torch.ones(1).as_subclass(Tagged)
reads.clear()
for _ in range(12):
    loss = model(x).sum(); loss.backward(); total = total + loss
print(reads)
=== a debugger sees each line once
import sys
lines = []
def debugger(frame, event, argument):
    if event == "line" and frame.f_code.co_filename == step.__code__.co_filename:
        lines.append(frame.f_lineno - step.__code__.co_firstlineno)
    return debugger
def step(model):
    loss = model(x).exp().mul(2).sum()
    loss.backward()
model = mlp()
step(model)
sys.settrace(debugger); step(model); sys.settrace(None)
print(lines)
=== NaN in backward raises nothing
t = torch.zeros(2, requires_grad=True)
(t.sqrt() * 0).sum().backward()
print(t.grad)
=== a checkpoint is recomputed once
norm = nn.BatchNorm1d(4)
x[0, 0] = float("nan")
checkpoint(norm, x.requires_grad_(), use_reentrant=False).sum().backward()
print(norm.num_batches_tracked)
=== unpack hooks run once
def unpack(t):
    print("unpacked")
    return t
with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpack):
    loss = mlp()(x).sqrt().sum()
loss.backward()
=== tensors are freed at the same time
import gc, weakref
gc.disable()
def step(model, old):
    hidden = model[0](x)
    spare = hidden * 2
    weakref.finalize(spare, print, "spare freed")
    mixed = hidden + old.sum()
    del spare
    print("after del")
    weakref.finalize(hidden, print, "hidden freed")
    mixed.sum().backward()
    return model[0].bias + 1
model = mlp()
old = step(model, torch.zeros(1))
step(model, old)
weakref.finalize(model[0].weight, print, "weight freed")
del model, old
print("end")
=== no tensor waits for the garbage collector
import gc
def train():
    model, kept = mlp(), []
    opt = sgd(model)
    for step in range(12):
        t = x.clone().requires_grad_()
        loss = (model(t) * (step != 9)).square().sqrt().sum()
        opt.zero_grad(); loss.backward(); opt.step()
        kept.append(loss + (kept[-1] if kept else loss.item()))
    try:
        loss.backward()
    except RuntimeError:
        pass
gc.collect(); gc.disable(); train()
gc.set_debug(gc.DEBUG_SAVEALL); gc.collect(); gc.set_debug(0)
print(sum(issubclass(type(one), torch.Tensor) for one in gc.garbage))
gc.garbage.clear()
=== a reentrant checkpoint leaves no cycle
import gc, weakref
gc.disable()
def step():
    t = x.clone().requires_grad_()
    hidden = t * 2
    weakref.finalize(t, print, "freed")
    checkpoint(mlp(), hidden, use_reentrant=True).sum().backward()
step()
print("end")
=== a reentrant checkpoint frees its input as backward goes on
from torch.multiprocessing.reductions import StorageWeakRef
first = x.clone().requires_grad_() * 2
hidden = first + 1
memory = StorageWeakRef(hidden.untyped_storage())
first.register_hook(lambda gradient: print(memory.expired()))
hidden = checkpoint(mlp(), hidden, use_reentrant=True)
hidden.sum().backward()
=== a hook under create_graph leaves no cycle
import gc, weakref
gc.disable()
def step():
    t = x.clone().requires_grad_()
    weakref.finalize(t, print, "freed")
    hidden, kept = t.sin(), []
    hidden.register_hook(kept.append)
    torch.autograd.grad(hidden.sin().sum(), t, create_graph=True)
    kept.clear()
step()
print("end")
=== anomaly mode looks off and adds no warning
import warnings
print(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
loss = mlp()(x).sum()
loss.backward()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        loss.backward()
    except RuntimeError:
        print(caught)
=== the script's own anomaly mode
import warnings
with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
    warnings.simplefilter("always")
    print(torch.is_anomaly_enabled())
    try:
        (torch.zeros(2, requires_grad=True).sqrt() * 0).sum().backward()
    except RuntimeError as error:
        print(error, str(caught[-1].message).strip().splitlines()[-2:-1])
print(torch.is_anomaly_enabled())
=== the inference fast path
layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
encoder = nn.TransformerEncoder(layer, 2).eval()
with torch.no_grad():
    print(encoder(torch.randn(2, 4, 8), src_key_padding_mask=torch.arange(4) >= torch.tensor([[2], [4]])).tolist())
=== warnings name the script's line
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("default")
    for _ in range(2):
        F.mse_loss(y, y[:, 0])
        F.mse_loss(y, y[:, 0])
        mlp()(x).grad
        torch.tensor(x)
print([(w.filename.startswith("<program"), w.lineno) for w in caught])
=== a view of changed memory gains no node
base = mlp(4)(x)
view = base[0]
base.mul_(2)
before = torch.autograd._get_sequence_nr()
view.detach(); view.tolist(); view > 0
print(torch.autograd._get_sequence_nr() - before)
=== the script's own modes and subclasses see the same calls
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        print(func.__name__)
        return func(*args, **(kwargs or {}))
class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func)
        return func(*args, **(kwargs or {}))
class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        print(func.__name__)
        return super().__torch_function__(func, types, args, kwargs)
model = mlp()
opt = sgd(model)
for mode in (Functions(), Operators()):
    with mode:
        opt.zero_grad(); model(x / y).exp().sum().backward(); opt.step()
model(x.as_subclass(Loud)).relu_().sum().backward()
=== symbolic tracing sees the functions of torch.nn.functional
model = mlp()
print(torch.fx.symbolic_trace(lambda t: F.dropout(F.relu(t, inplace=True), 0.1)).code)
print(F.relu(model(x)).sum().item())
=== a default device
with torch.device("meta"):
    model = mlp()
    model(torch.ones(2, 4)).sum().backward()
print(model[0].weight.grad)
=== tensors can be swapped and pickled
import pickle
one, other = mlp(), mlp()
one(x).sum().backward()
torch.utils.swap_tensors(one[0].bias, other[0].bias)
print(one[0].bias.tolist(), vars(one[0].weight), len(pickle.dumps(vars(one[0].weight.grad))))
=== function transforms
from torch.func import grad, hessian, jacfwd, vmap
def f(t):
    return (t.sin() / t.norm()).sum()
print(vmap(grad(f))(x).tolist(), hessian(f)(x[0]).tolist(), jacfwd(f)(x[0]).tolist())
print(torch.autograd.functional.jacobian(torch.sqrt, x[0].abs(), vectorize=True).tolist())
print(torch.autograd.gradcheck(f, x[0].double().requires_grad_()))
=== TorchScript
model = mlp()
traced, scripted = torch.jit.trace(model, x), torch.jit.script(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
for _ in range(4):
    traced(scripted(x)).sum().backward()
print(len(list(traced.inlined_graph.nodes())), model[0].weight.grad.tolist())
=== autocast and a GradScaler
model, scaler = mlp(), torch.amp.GradScaler("cpu")
opt = sgd(model)
for _ in range(6):
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.mse_loss(model(x), 9 * y)
    scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
print(scaler.get_scale(), model[0].weight.tolist())
=== torch.compile makes the same graphs
torch.compiler.reset()
graphs = []
def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph
model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), mlp())
opt = sgd(model)
whole = torch.compile(lambda t: model(t.unflatten(0, (2, 3))).sum(), backend=backend, fullgraph=True)
@torch.compile(backend=backend)
def step():
    opt.zero_grad()
    model(x).sum().backward()
    opt.step()
for _ in range(3):
    whole(x).backward()
    step()
print(graphs, model[1][0].bias.tolist())
=== a step is given the objects that the script gave
class Averaging(torch.optim.SGD):
    def step(self, model, report=None, closure=None):
        print(type(model).__name__, report is print, getattr(closure, "calls", None))
class Counting:
    calls = 3
    def __call__(self):
        pass
model = mlp()
opt = Averaging(model.parameters())
opt.step(model); opt.step(len, print); opt.step(model, closure=Counting())
=== a step that raises keeps nothing
import gc, weakref
table = nn.Embedding(3, 2, sparse=True)
opt = torch.optim.Adam(table.parameters())
weakref.finalize(table.weight, print, "freed")
table(torch.tensor([1])).sum().backward()
try:
    opt.step()
except RuntimeError:
    pass
del table, opt
gc.collect()
print("end")
=== Variable
import warnings
from torch.autograd import Variable
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    wrapped = Variable(mlp()(x), volatile=True)
print(wrapped, Variable(), isinstance(x, Variable), Variable(x).data_ptr() == x.data_ptr(), caught[0].lineno)
print(torch.compile(lambda t: Variable(t) * 2, backend="eager")(y))
=== a default device in a thread
import threading
def work():
    torch.set_default_device("cpu")
    mlp()(x).sum().backward()
    torch.set_default_device(None)
    print(mlp()(x).shape)
thread = threading.Thread(target=work)
thread.start(); thread.join()
=== batched gradients after a plain backward call
model = mlp()
model(x).sum().backward()
print(torch.autograd.grad(model(x).sum(1), model[0].weight, torch.eye(6), is_grads_batched=True)[0].tolist())
=== a debugger can step out of a call
import bdb, sys
class Lines(bdb.Bdb):
    def user_line(self, frame):
        print(frame.f_code.co_name)
        self.set_continue() if frame.f_code.co_name == "outer" else self.set_next(frame)
def inner():
    x + 1
    Lines().set_trace()
    return 1
def outer():
    inner()
    return 2
outer()
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("body", "_expected"), programs(PROGRAMS))
def test_same_output(body, _expected):
    if "torch.jit" in body and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    plain, traced = run(body, traced=False), run(body)
    assert (plain.error, traced.error) == (None, None)
    assert plain.output
    assert traced.output == plain.output


@pytest.mark.parametrize(
    "body",
    [
        "F.relu(mlp(4)(x) @ x)",
        "F.nll_loss(x, y)",
        "F.cross_entropy(x, [0, 1])",
        "F.layer_norm(x, (5,))",
        "mlp()(x).backward()",
        "x.size(9)",
        "torch.autograd.Variable(x.long(), requires_grad=True)",
        "raise type('Batch', (Exception,), {'exceptions': None})",
        "import dataclasses; raise dataclasses.make_dataclass('Frozen', [], bases=(Exception,), frozen=True)",
    ],
)
def test_same_traceback(body):
    def frames(result):
        hide_own_frames(result.error)
        return [(frame.name, frame.lineno) for frame in traceback.extract_tb(result.error.__traceback__)[1:]]

    assert frames(run(body)) == frames(run(body, traced=False))


def test_a_thread_that_outlives_the_trace_computes_as_before(monkeypatch):
    monkeypatch.setattr(torch.overrides, "has_torch_function", torch.overrides.has_torch_function)
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    batch, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])

    @torch.no_grad()
    def infer():
        return encoder(batch, src_key_padding_mask=padding).tolist()

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with gradscope.watch():
            pool.submit(lambda: encoder(batch).sum().backward()).result()
        assert pool.submit(infer).result() == infer()


def test_torch_is_as_it_was():
    def state():
        owners = (torch, torch.autograd, torch.fx.traceback, torch.overrides, torch.nn.Parameter, torch.optim.Optimizer)
        owners += (torch.nn.functional, type(torch.autograd.Variable))
        functions = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
        return functions, torch.is_anomaly_enabled(), internals.function_modes()

    body = "model = mlp(); model(x).sum().backward(); sgd(model).step()"
    run(body, traced=False)
    before = state()
    run(body)
    assert state() == before


def test_a_fault_of_ours_is_recorded_once_and_changes_nothing(monkeypatch):
    body = "model = mlp(); model(x).sum().backward(); print(model[0].bias.grad)"
    monkeypatch.setattr(Dataflow, "differentiable", lambda *_: 1 / 0)
    result = run(body, faults=1)
    assert result.output == run(body, traced=False).output
    assert "ZeroDivisionError" in result.report.internal_errors[0]


def test_a_missing_seam_is_stated_and_the_rest_goes_on(monkeypatch):
    monkeypatch.setattr(internals, "ENGINE_SEAM", "_renamed")
    result = run("mlp()(x).sum().backward()")
    assert result.error is None
    assert result.report.nodes
    assert "backward calls are not seen" in result.report.limits[0]
