"""Includes point one way, from later stages to earlier ones."""

import re

import pytest

from harness import ROOT

SOURCES = ROOT / "src" / "kilnrt"

# What each stage stands on directly. It may also include whatever those may.
BELOW = {
    "base": [],
    "program": ["base"],
    "network": ["base"],
    "convert": ["program", "network"],
    "optimize": ["network"],
    "kernel": ["network"],
    "plan": ["kernel", "optimize"],
    "cpu": ["plan"],
    "cuda": ["plan"],
    "runtime": ["convert", "cpu", "cuda"],
    "onnx": ["runtime"],
    "capi": ["onnx"],
    "cli": ["onnx"],
}


def visible_from(stage):
    return {stage}.union(*map(visible_from, BELOW[stage]))


@pytest.mark.parametrize("stage", sorted(path.name for path in SOURCES.iterdir() if path.is_dir()))
def test_a_stage_includes_only_what_is_below_it(stage):
    assert stage in BELOW, "give the new stage its place in the table"
    allowed = visible_from(stage)
    wrong = [
        f"{path.relative_to(ROOT)} includes {folder}/"
        for path in (SOURCES / stage).rglob("*.*")
        for folder in re.findall(r'^#include ["<](?:kilnrt|\.\.)/(\w+)/', path.read_text(), re.MULTILINE)
        if folder not in allowed
    ]
    assert not wrong
