"""Random graphs against eager PyTorch. `--graphs 2000` makes a longer run."""

import copy

import torch

import kilnrt
from harness import assert_close, copies_on, observe, torch_device
from random_graphs import generate


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("graphs")))


def is_allowed(program, arguments):
    """Export may narrow a dynamic size, for example to the even ones."""
    try:
        program.module()(*arguments)
    except (AssertionError, RuntimeError):
        return False
    return True


def test_random_graph(seed, device):
    graph = generate(seed)
    print(graph)
    example, *more = graph.argument_sets
    dynamic = tuple(None if axis is None else {axis: torch.export.Dim.AUTO} for axis in graph.dynamic)
    placed = copy.deepcopy(graph).to(torch_device(device))
    program = torch.export.export(placed, copies_on(device, example), dynamic_shapes=(dynamic,))
    compiled = kilnrt.compile(program, device=device, require_full_compilation=True)
    calls = [example, *(other for other in more if is_allowed(program, copies_on(device, other)))]
    assert_close(observe(compiled, calls, device), observe(graph, calls, "cpu"))
