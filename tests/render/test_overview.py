import random

import pytest
from msgspec.structs import replace

from gradscope.errors import GradscopeError
from gradscope.record.graph import Graph
from gradscope.record.model import Record
from gradscope.record.places import Stack
from gradscope.render.graphs.overview import MOST_BOXES
from gradscope.render.views import GraphOptions, draw_record, record_picture

from .builders import Builder, blocks_record, stale_report, unrolled_record


def tree(record, **options):
    return draw_record(record, GraphOptions(**options), "text").decode().replace("\u00d7", "x")


def frames(record, **options):
    return [(path[-1].label, path[-1].repeats) for path in record_picture(record, GraphOptions(**options)).groups()]


def test_equal_blocks_are_drawn_once():
    assert tree(blocks_record(48)).splitlines()[:-1] == [
        "Iteration 1: 147 operation nodes",
        "├─ model",
        "│  ├─ #1 AddmmBackward0 [4, 8]",
        "│  │     embed · train.py:9",
        "│  │     ◇ weight",
        "│  ├─ layers.0 to layers.47, x48",
        "│  │  ├─ #2 AddmmBackward0 [4, 32]  ← #1  ↺ #4",
        "│  │  │     up · train.py:9",
        "│  │  │     ◇ weight",
        "│  │  ├─ #3 AddmmBackward0 [4, 8]  ← #2",
        "│  │  │     down · train.py:9",
        "│  │  │     ◇ weight",
        "│  │  └─ #4 x = AddBackward0 [4, 8]  ← #1, #3",
        "│  │        train.py:9",
        "│  └─ #5 output = AddmmBackward0 [4, 8]  ← #4",
        "│        head · train.py:4",
        "│        ◇ weight",
        "└─ #6 loss = MseLossBackward0 scalar [root]  ← #5",
        "      train.py:7",
    ]


def test_the_order_of_nodes_in_the_record_does_not_matter():
    record = blocks_record(3)
    expected = tree(record)
    nodes, (root,) = record.graphs[0].nodes, record.graphs[0].roots
    order = random.Random(0).sample(range(len(nodes)), len(nodes))
    shuffled = [replace(nodes[old], inputs=tuple(map(order.index, nodes[old].inputs))) for old in order]
    record.graphs[0] = Graph(shuffled, (order.index(root),))
    assert tree(record) == expected


def test_the_nodes_of_one_call_share_a_box_until_their_module_is_expanded():
    builder = Builder()
    product = builder.linear("model", builder.call("TBackward0", "block(x)", module="model"))
    view = builder.call("ViewBackward0", "block(x)", product, module="model", shape=(2, 2, 8))
    builder.nodes = [replace(node, order=1) for node in builder.nodes]
    builder.backward(view)
    (box,) = record_picture(builder.record, GraphOptions()).boxes
    assert (box.title, box.shape, box.lines[0]) == ("AddmmBackward0", "[2, 2, 8]", "model · train.py:9 · 3 nodes")
    assert len(record_picture(builder.record, GraphOptions(expand=("model",))).boxes) == 3


def test_a_graph_made_outside_a_trace_is_drawn_node_by_node():
    record = unrolled_record(5)
    record.stacks = [Stack()]
    record.graphs[0].nodes = [replace(node, stack=0, order=0) for node in record.graphs[0].nodes]
    record.backwards[0].stack = 0
    picture = record_picture(record, GraphOptions())
    assert (len(picture.boxes), len(picture.arrows)) == (12, 11)


def test_operations_that_share_a_library_call_stack_are_no_loop():
    builder = Builder()
    x = builder.linear("model")
    for _ in range(5):
        x = builder.call("ViewBackward0", "block(x)", x, module="model")
    builder.backward(x)
    assert [box.repeats for box in record_picture(builder.record, GraphOptions()).boxes] == [1] * 6


def test_a_module_that_is_used_twice_has_no_frame():
    builder = Builder()
    x = builder.call("ReluBackward0", "block(x)", builder.linear("model.first"), module="model.relu")
    builder.backward(builder.call("ReluBackward0", "block(x)", builder.linear("model.last", x), module="model.relu"))
    assert frames(builder.record) == [("model", 1)]


def test_an_alternating_pattern_is_one_repeat():
    builder = Builder()
    x = builder.linear("net.0", shape=(1,))
    for index in range(1, 101, 2):
        x = builder.call("ReluBackward0", "block(x)", builder.linear(f"net.{index}", x), module=f"net.{index + 1}")
    builder.backward(x)
    assert frames(builder.record) == [("net", 1), ("net.1 to net.100", 50)]


def test_time_steps_fold_into_a_loop():
    picture = record_picture(unrolled_record(4000), GraphOptions())
    assert [box.repeats for box in picture.boxes] == [1, 4000, 4000, 1]
    (loop,) = (arrow for arrow in picture.arrows if arrow.kind == "loop")
    assert (picture.boxes[loop.source].title, picture.boxes[loop.target].title) == ("TanhBackward0", "AddmmBackward0")


def test_depth_closes_modules():
    titles = [
        [box.title for box in record_picture(blocks_record(4), GraphOptions(depth=depth)).boxes] for depth in (0, 1)
    ]
    assert titles[0] == ["model", "MseLossBackward0"]
    assert titles[1] == ["AddmmBackward0", "layers.0 to layers.3", "AddmmBackward0", "MseLossBackward0"]


def test_expand_takes_a_block_out_of_its_run():
    record = blocks_record(9)
    assert frames(record, depth=0, expand=("layers.4",)) == [("model", 1), ("layers", 1), ("layers.4", 1)]
    assert "layers.5 to layers.8" in tree(record, depth=0, expand=("layers.4",))


def test_saved_tensors_are_counted_with_their_bytes():
    assert "saves self [4, 8] x16, 2 KiB" in tree(unrolled_record(16), saved=True)


@pytest.mark.parametrize("depth", [None, 5])
def test_a_model_with_nothing_to_fold_still_fits(depth):
    builder = Builder()
    outputs = []
    for index in range(2000):
        outputs.append(builder.linear(f"model.part{index}", *outputs[-30:], shape=(index,)))
    builder.backward(outputs[-1])
    picture = record_picture(builder.record, GraphOptions(depth=depth))
    assert 10 < len(picture.boxes) <= MOST_BOXES
    assert sum(box.tally.nodes for box in picture.boxes) == 2000


def test_a_dense_model_loses_its_long_arrows_and_says_so():
    builder = Builder()
    outputs = []
    for index in range(60):
        outputs.append(builder.linear(f"model.part{index}", *outputs, shape=(index,)))
    builder.backward(outputs[-1])
    source = draw_record(builder.record, GraphOptions(), "dot").decode()
    assert 60 < source.count(" -> ") < 300
    assert "long arrows" in source


def test_each_backward_of_an_iteration_has_a_frame():
    builder = Builder()
    builder.backward(builder.linear("critic"))
    builder.backward(builder.linear("critic"))
    builder.backward(builder.linear("generator"), code="total += loss")
    assert frames(builder.record) == [
        ("1. backward at train.py:8, the last of 2", 1),
        ("2. backward at train.py:11", 1),
    ]


def test_compare_marks_what_is_new_gone_and_carried_over():
    builder = Builder()
    builder.backward(builder.loss(builder.linear("warmup", builder.linear("cell"))), 1)
    builder.backward(builder.loss(builder.linear("late", builder.linear("cell", builder.linear("cell", age=1)))), 2)
    picture = record_picture(builder.record, GraphOptions(compare=(1, 2)))
    changes = [(box.lines[0].split()[0], *box.badges) for box in picture.boxes if "root" not in box.badges]
    assert changes == [("cell", "carried"), ("warmup", "gone"), ("cell",), ("cell",), ("late", "new")]
    assert [box.survivor for box in picture.boxes].count(True) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iteration": 7}, r"iteration 7 was not kept. The record has: 1, 2 .*trace --keep-iteration 7"),
        ({"compare": (1, 9)}, "iteration 9 was not kept"),
        ({"iteration": 99}, "no iteration 99: the run had 10 iterations, counted from 1. .* 1, 2$"),
        ({"iteration": 0}, "no iteration 0: the run had 10 iterations"),
        ({"compare": (1, 1)}, "two different iterations"),
        ({"expand": ("model.lsmt",)}, "no module `model.lsmt`.*Try model.lstm"),
    ],
)
def test_a_request_that_cannot_be_met_says_what_can(options, message):
    with pytest.raises(GradscopeError, match=message):
        tree(replace(stale_report().records[0], iterations=10), **options)


def test_a_run_without_backward_has_nothing_to_draw():
    with pytest.raises(GradscopeError, match="no backward call"):
        tree(Record())


def test_a_call_of_many_operations_is_titled_by_what_the_user_called():
    builder = Builder()

    def composite(x, code, module, weights=()):
        first = len(builder.nodes)
        leaves = [builder.leaf(f"{module}.{name}") for name in weights]
        for op in ("AddmmBackward0", "SoftmaxBackward0", "AddmmBackward0"):
            x = builder.call(op, code, x, *leaves, module=module)
            builder.nodes[x].order = first
        return x

    x = builder.linear("model.embed")
    for layer in range(3):
        weights = ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")
        x = composite(x, "block(x)", f"model.layers.{layer}.self_attn", weights)
        stack = builder.nodes[x].stack
        builder.record.stacks[stack] = replace(builder.record.stacks[stack], library="torch.nn.modules.activation")
    builder.backward(composite(x, "torch.tanh(cell(h) + x)", ""))
    boxes = record_picture(builder.record, GraphOptions()).boxes
    assert [box.title for box in boxes] == ["AddmmBackward0", "self_attn", "tanh"]
    assert boxes[1].lines[-1] == "◇ in_proj_weight, in_proj_bias, out_proj.weight, bias"
