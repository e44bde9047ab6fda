"""Dividing samples among ranks and layers among stages, and refusing what cannot be."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait import UserError
from plait.parallel.balance import MicrobatchLimits, divide
from plait.parallel.layout import Layout
from plait.parallel.stages import plan_stages
from tests.support.runs import plait
from tests.support.steps import example_of

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def samples_of(lengths):
    return [(example_of(np.zeros(length, int), np.ones(length)),) for length in lengths]


def examples_in(plan, batch):
    examples = [example for sample in batch for example in sample]
    return [[[examples[place] for place in group] for group in share] for share in plan]


def tokens_in(groups):
    return sum(len(example) for group in groups for example in group)


@seeded
@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=40),
    dp=st.integers(1, 5),
    pp=st.integers(1, 3),
    vpp=st.integers(1, 2),
    samples=st.none() | st.integers(1, 4),
    tokens=st.none() | st.integers(50, 500),
)
def test_each_example_runs_once_within_the_limits(lengths, dp, pp, vpp, samples, tokens):
    batch = samples_of(lengths)
    layout = Layout(dp * pp, pp=pp, vpp=vpp)
    plan = examples_in(divide(batch, layout, MicrobatchLimits(samples, tokens), cost=float), batch)

    groups = [group for share in plan for group in share]
    assert sorted(id(e) for group in groups for e in group) == sorted(id(s[0]) for s in batch)
    (count,) = {len(share) for share in plan}
    assert len(plan) == dp
    assert vpp == 1 or count <= pp or count % pp == 0
    for group in groups:
        assert len(group) <= (samples or len(batch))
        assert len(group) == 1 or tokens_in([group]) <= (tokens or sum(lengths))
    loads = [tokens_in(share) for share in plan]
    assert max(loads) - min(loads) <= max(lengths)


def test_ranks_get_equal_cost_and_not_equal_rows():
    batch = samples_of([100, 50, 50, 50, 50])
    plan = divide(batch, Layout(2), MicrobatchLimits(), cost=lambda length: length**2)
    assert [tokens_in(share) for share in examples_in(plan, batch)] == [100, 200]


def layer_counts(layers, head, pp, vpp=1, **fixed):
    stages = plan_stages([1.0] * layers, head, Layout(pp, pp=pp, vpp=vpp), **fixed)
    assert [layer for stage in stages for layer in stage.layers] == list(range(layers))
    return [len(stage.layers) for stage in stages]


def test_stages_are_balanced_by_cost():
    assert layer_counts(30, head=0, pp=3) == [10, 10, 10]
    assert layer_counts(30, head=6, pp=3) == [12, 12, 6]
    assert layer_counts(4, head=9, pp=3) == [2, 2, 0]


def test_the_end_stages_can_be_set():
    assert layer_counts(30, 6, pp=4, first_rank_layers=5, last_rank_layers=3) == [5, 11, 11, 3]
    assert layer_counts(30, 6, pp=2, last_rank_layers=20) == [10, 20]
    assert layer_counts(12, 0, pp=2, vpp=2, first_rank_layers=5, last_rank_layers=7) == [2, 4, 3, 3]


@pytest.mark.parametrize(("pp", "first", "last"), [(2, 3, 3), (2, 9, None), (4, 4, 3)])
def test_end_stages_that_do_not_add_up_are_refused(pp, first, last):
    with pytest.raises(UserError, match="of the model's 8 layers"):
        layer_counts(8, 0, pp, first_rank_layers=first, last_rank_layers=last)


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        (
            {"nproc_per_node": 3, "tensor_model_parallel_size": 3},
            "TP3 cannot divide the model's 4 attention heads",
            "--nproc_per_node 4 --tensor_model_parallel_size 4   (TP4)",
        ),
        (
            {"tensor_model_parallel_size": 2},
            "needs a multiple of 2 ranks, and this run has 1",
            "--nproc_per_node 2   (TP2)",
        ),
        (
            {
                "nproc_per_node": 2,
                "pipeline_model_parallel_size": 2,
                "virtual_pipeline_model_parallel_size": 3,
            },
            "4 layers cannot fill 6 stages",
            "--virtual_pipeline_model_parallel_size 2   (PP2 × VPP2)",
        ),
    ],
)
def test_an_impossible_layout_is_refused_with_its_neighbours(run, capfd, flags, cause, remedy):
    assert plait("sft", **run | flags) == 2
    error = capfd.readouterr().err
    assert error.count(cause) == 1
    assert remedy in error
    assert not run["output_dir"].exists()
