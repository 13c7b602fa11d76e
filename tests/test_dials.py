import math
import random

import numpy as np
import pytest
import torch

from ctrlkit import CtrlkitError
from ctrlkit.core.dial import Dial
from ctrlkit.data.balancing import balancing_weights, contrasting, covered_range, draw_rows
from ctrlkit.model.conditioning import SLOT
from ctrlkit.model.controls import Controls, Interpolation, gap_knots

COUNT = Dial("n", (1, 200), (5, 150), direction=1, step=1)
LEVEL = Dial("x", (-1, 1), (-1, 1))


def test_the_control_embedding_is_the_papers_equation():
    controls = Controls.create("cie", [COUNT, LEVEL], [], torch.randn(9, 16))
    for index, (dial, value) in enumerate([(COUNT, 137), (LEVEL, -0.3)]):
        signal = torch.full((3, 2), math.nan)
        signal[SLOT, index] = dial.position(value)
        alpha = (dial.bounds[1] - value) / (dial.bounds[1] - dial.bounds[0])
        lower, upper = controls.slot_vectors[2 * index : 2 * index + 2]
        is_slot, vector, _ = controls(signal)
        assert is_slot.item()
        torch.testing.assert_close(vector, alpha * lower + (1 - alpha) * upper)
    assert sum(each.numel() for each in controls.parameters()) == 2 * 2 * 16


@pytest.mark.parametrize("dial", [COUNT, LEVEL])
def test_interpolation_weights_rebuild_their_value_even_in_a_16_bit_model(dial):
    knots = gap_knots(dial)
    interpolation = Interpolation.over([(0, knots)]).to(torch.bfloat16)
    values = torch.rand(500, generator=torch.Generator().manual_seed(0)) * 5 - 2.5
    weights = interpolation(values[:, None, None])
    assert weights.dtype == torch.float32 and ((weights > 0).sum(-1) <= 2).all()
    torch.testing.assert_close(weights @ torch.tensor(knots), values.clamp(knots[0], knots[-1]))
    assert not interpolation(torch.tensor([[math.nan]])).any()


@pytest.mark.parametrize("target", [4, 151, math.nan, math.inf, "nan", "many", "160:190", True])
def test_a_bad_target_names_the_trained_range(target):
    with pytest.raises(CtrlkitError, match="5 to 150"):
        COUNT.goal(target)


@pytest.mark.parametrize("target", ["60:40", ":", "1:2:3", None, 50.5, "50.2:50.4", {}])
def test_other_bad_targets(target):
    with pytest.raises(CtrlkitError):
        COUNT.goal(target)


def test_clamping_moves_to_the_nearest_end_but_never_excuses_nan():
    assert [COUNT.goal(value, clamp=True).asked for value in (-3, 999, 50)] == [5, 150, 50]
    with pytest.raises(CtrlkitError):
        COUNT.goal(math.nan, clamp=True)


def test_a_ranges_error_is_the_distance_to_it():
    closed, open_ended = COUNT.goal("40:60"), COUNT.goal((None, 100))
    assert [closed.error(value) for value in (30, 40, 60, 61)] == [-10, 0, 0, 1]
    assert open_ended.asked == [None, 100] and open_ended.met(1) and not open_ended.met(101)


def test_tolerance_is_exact_for_counts_and_a_share_of_the_range_otherwise():
    assert COUNT.goal(50).met(50) and not COUNT.goal(50).met(51)
    assert LEVEL.goal(0).met(0.1) and not LEVEL.goal(0).met(0.11) and not LEVEL.goal(0).met(None)


def test_balancing_evens_out_a_skewed_range_and_weakens_correlation():
    rng = np.random.default_rng(0)
    first = rng.beta(1, 2, 4000)
    positions = np.stack([first, np.clip(first + rng.normal(0, 0.3, 4000), 0, 1)], axis=1)
    drawn = positions[draw_rows(balancing_weights(positions), 8000, seed=0)]
    assert abs(drawn[:, 0].mean() - 0.5) < 0.4 * abs(first.mean() - 0.5)
    assert np.corrcoef(drawn.T)[0, 1] < np.corrcoef(positions.T)[0, 1] - 0.1


def test_even_weights_use_every_row_once_an_epoch():
    assert sorted(draw_rows(np.ones(50), 100, seed=3)) == sorted([*range(50)] * 2)


def test_the_covered_range_ignores_a_stray_row():
    values = [random.Random(i).randint(10, 60) for i in range(500)]
    assert covered_range([*values, 190], (1, 200)) == (10, 60)


def test_contrasting_rows_are_far_apart():
    positions = np.array([[0.5], [0.51], [0.52], [0.05], [0.95], [0.3]])
    chosen = contrasting(positions, [0, 0, 0, 0, 0, 1], keep=3)
    assert len(set(chosen)) == 4 and {3, 4, 5} < set(chosen)
