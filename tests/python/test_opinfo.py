"""A seeded slice of PyTorch's OpInfo suite. opinfo.py runs all of it."""

import random

import pytest
import torch

import opinfo

SLICE = {"float32": 60, "float16": 20, "int64": 20, "bool": 12}  # entries of each type
SAMPLES = 4
LEAST_MATCHING = 0.6  # so that a slice cannot pass by refusing everything


@pytest.mark.parametrize("dtype", SLICE)
def test_slice_matches_or_is_refused(dtype, device):
    recipe = opinfo.Recipe(device, SAMPLES)
    names = random.Random(dtype).sample(opinfo.names_for(dtype, recipe.place), SLICE[dtype])
    results = {name: opinfo.run_entry(name, dtype, recipe, cache=None) for name in names}
    assert {name: reason for name, (outcome, reason) in results.items() if outcome == opinfo.FAILURE} == {}
    assert sum(outcome == opinfo.MATCH for outcome, _ in results.values()) >= LEAST_MATCHING * len(names)


@pytest.mark.parametrize(
    "got",
    [
        torch.tensor([1.0, 2.001]),
        torch.tensor([1.0, torch.nan]),
        torch.tensor([[1.0, 2.0]]),
        torch.tensor([1, 2]),
        1.0,
    ],
)
def test_a_wrong_value_is_noticed(got):
    expected = torch.tensor([1.0, 2.0])
    assert opinfo.difference(expected, expected, expected.double(), exact=True) is None
    assert opinfo.difference(got, expected, expected.double(), exact=True)
