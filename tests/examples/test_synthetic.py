"""The examples that make their own data."""

from pathlib import Path


def test_a_circuit_learns_under_fixed_signs(example, capsys):
    errors = example("fixed_signs").main(neurons=40, steps=60)
    assert errors[-1] < errors[0] / 3
    assert "0 signs flipped and 0 connections appeared" in capsys.readouterr().out.splitlines()


def test_a_mean_over_classes_notices_the_dots_sooner(example):
    recalls = example("segmentation").main(steps=50, held_out=20)
    assert recalls["mean_over_classes", "dot"] > recalls["mean_over_pixels", "dot"] + 0.3
    assert recalls["cross_entropy_and_dice", "disc"] > 0.7
    assert Path("outputs/segmentation.png").exists()
