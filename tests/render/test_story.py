import random
from graphlib import TopologicalSorter

import pytest

from gradscope.findings import Annotation, GraphExcerpt, Highlight
from gradscope.record.graph import Graph
from gradscope.render.graphs.story import MOST_BOXES, story_picture

from .builders import Builder, blocks_record, finding_with, span, stale_report, unrolled_record


def picture_of(record, story):
    return story_picture(record, finding_with(story), story)


def marked(picture, kind):
    return [box for box in picture.boxes if kind in box.badges]


def operations(graph):
    return [index for index, node in enumerate(graph.nodes) if node.parameter is None]


def test_survivors_are_boxed_and_the_edge_out_of_them_stands_out():
    report = stale_report()
    picture = picture_of(report.records[0], report.findings[0].excerpt)
    (failing,) = marked(picture, "failing")
    assert [box for box in picture.boxes if box.survivor] == [failing]
    assert failing.groups[0].label == "iteration 1"
    assert (failing.title, failing.shape, failing.code) == ("LstmBackward0", "[4, 8]", "self.lstm(x, hidden)")
    assert failing.lines == ["model.lstm · train.py:3", "◇ model.lstm.weight"]
    assert [picture.boxes[arrow.source] for arrow in picture.arrows if arrow.kind == "stale"] == [failing]


def test_a_nan_spreads_through_the_folded_layers_after_its_birthplace():
    record = blocks_record(12)
    graph = record.graphs[0]
    born = next(index for index in operations(graph) if "layers.5.up" in record.stacks[graph.nodes[index].stack].module)
    story = GraphExcerpt(graph, 1, highlights=(Highlight(born, "nonfinite"), Highlight(graph.roots[0], "spread")))
    before, after = (box for box in picture_of(record, story).boxes if box.folded)
    assert before.lines[0].startswith("model.embed to layers.3")
    assert not before.badges
    assert after.lines[0].startswith("model.layers.6 to head")
    assert "spread" in after.badges


def test_a_long_unrolled_loop_stays_a_glance():
    record = unrolled_record(4000)
    graph = record.graphs[0]
    picture = picture_of(record, GraphExcerpt(graph, 1, highlights=(Highlight(4001, "failing"),)))
    assert len(picture.boxes) <= 10
    assert sum(box.tally.nodes for box in picture.boxes) == len(operations(graph))


def test_the_survivors_of_many_iterations_share_a_few_frames():
    builder = Builder()
    total = builder.linear("model", age=99)
    survivors = {total: "iteration 1"}
    for iteration in range(2, 100):
        total = builder.call("AddBackward0", "total += loss", total, age=100 - iteration)
        survivors[total] = f"iteration {iteration}"
    graph = builder.backward(builder.loss(total), 100)
    picture = picture_of(builder.record, GraphExcerpt(graph, 100, survivors))
    labels = [path[-1].label for path in picture.groups()]
    assert labels == ["iteration 1", "iterations 2 to 98", "iteration 99", "iteration 100"]


@pytest.mark.parametrize("kind", ["write", "cut", "unused", "holder"])
def test_an_aside_is_a_box_with_its_own_kind_of_arrow(kind):
    record = blocks_record(1)
    graph = record.graphs[0]
    story = GraphExcerpt(graph, 1, annotations=(Annotation(kind, "label", span("total += loss"), graph.roots[0]),))
    picture = picture_of(record, story)
    (box,) = marked(picture, kind)
    (arrow,) = (arrow for arrow in picture.arrows if arrow.kind == kind)
    assert (box.title, box.code) == ("train.py:11", "total += loss")
    assert {picture.boxes[end].title for end in (arrow.source, arrow.target)} == {box.title, "MseLossBackward0"}


def test_a_leaf_that_is_pointed_at_gets_a_box():
    record = blocks_record(1)
    (box,) = marked(picture_of(record, GraphExcerpt(record.graphs[0], 1, highlights=(Highlight(0, "saved"),))), "saved")
    assert box.title == "AccumulateGrad"
    assert "◇ model.embed.weight" in box.lines


def test_a_few_highlights_of_one_kind_are_all_shown():
    record = blocks_record(2)
    graph = record.graphs[0]
    leaves = tuple(Highlight(index, "origin") for index, node in enumerate(graph.nodes) if node.parameter is not None)
    assert len(marked(picture_of(record, GraphExcerpt(graph, 1, highlights=leaves)), "origin")) == len(leaves) == 6


def test_a_story_needs_no_nodes():
    story = GraphExcerpt(Graph([], ()), 1, annotations=(Annotation("cut", "detached", source="model.encoder"),))
    assert [box.title for box in picture_of(Builder().record, story).boxes] == ["", "model.encoder"]


@pytest.mark.parametrize("seed", range(8))
def test_any_graph_is_folded_to_the_limit_without_losing_a_node(seed):
    chance = random.Random(seed)
    builder = Builder()
    for index in range(600):
        builder.call(f"Op{index}", "block(x)", *chance.sample(range(index), min(index, chance.randint(1, 3))))
    graph = builder.backward(599)
    kinds = ("failing", "origin", "carrier", "shared", "saved", "nonfinite", "spread", "flat", "held")[: seed + 2]
    highlights = tuple(Highlight(chance.randrange(600), kind) for kind in kinds for _ in range(1 + 3 * seed))
    asides = tuple(Annotation("cut", "", None, chance.randrange(600), "beyond") for _ in range(seed))
    survivors = {index: f"iteration {index // 20}" for index in range(30 * seed)}
    picture = picture_of(builder.record, GraphExcerpt(graph, 1, survivors, highlights, asides))
    assert len(picture.boxes) <= MOST_BOXES
    assert sum(box.tally.nodes for box in picture.boxes if box.tally) == 600
    assert all(any(not box.folded for box in marked(picture, kind)) for kind in kinds)


def test_folding_invents_no_cycle():
    record = blocks_record(12)
    graph = record.graphs[0]
    highlights = tuple(Highlight(node, "saved") for node in operations(graph)[4::13])
    picture = picture_of(record, GraphExcerpt(graph, 1, highlights=highlights))
    sorter = TopologicalSorter()
    for arrow in picture.arrows:
        sorter.add(arrow.target, arrow.source)
    assert len(list(sorter.static_order())) == len(picture.boxes)
