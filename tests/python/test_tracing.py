"""An engine's call inside PyTorch's tracers, dispatch modes and transforms."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import kilnrt
from harness import Call, assert_close, copies_on, observe, torchscript
from test_calls import Nested, nested_arguments

pytestmark = [pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"), pytest.mark.heavy]


def exported(function, example, **options):
    shapes = (tuple({0: Dim.AUTO} for _ in example),)
    return torch.export.export(Call(function), example, dynamic_shapes=shapes, **options)


def compiled(backend):
    return lambda function, _: torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def by_make_fx(**options):
    return lambda function, example: make_fx(function, **options)(*example)


TRACERS = {
    "make_fx": by_make_fx(),
    "make_fx_fake": by_make_fx(tracing_mode="fake"),
    "make_fx_symbolic": by_make_fx(tracing_mode="symbolic"),
    "make_fx_before_dispatch": by_make_fx(pre_dispatch=True),
    "functionalize": lambda function, example: torch.func.functionalize(function),
    "fx": lambda function, _: torch.fx.symbolic_trace(function),
    "jit": lambda function, example: torchscript().trace(function, example, check_trace=False),
    "export": lambda function, example: exported(function, example).module(),
    "export_strict": lambda function, example: exported(function, example, strict=True).module(),
    "export_functional": lambda function, example: (
        exported(function, example).run_decompositions({}).module()
    ),
    "dynamo": compiled("eager"),
    "aot": compiled("aot_eager"),
    "inductor": compiled("inductor"),
}


def tracers(*quick):
    """Runs a test with every tracer, but with only the quick ones unless slow tests are asked for."""
    rows = [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in TRACERS]
    return pytest.mark.parametrize("tracer", rows)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def engine_for(model, device, *example):
    example = copies_on(device, example)
    model = (model if isinstance(model, nn.Module) else Call(model)).to(device)
    shapes = [{0: Dim.AUTO} if isinstance(x, torch.Tensor) else Dim.DYNAMIC for x in example]
    shapes = (tuple(shapes),) if isinstance(model, Call) else shapes
    return kilnrt.compile(model, example, dynamic_shapes=shapes, require_full_compilation=True)


def calls(count):
    return [tuple(torch.randn(count, rows, 3).unbind()) for rows in (4, 4, 7)]


def uneven(x, y):
    return {"both": torch.cat([x, y, x])[1:], "half": x[::2].sum(1), "outer": (x[:, None] * y).flatten()}


@tracers(*TRACERS.keys() - {"inductor"})
def test_results_and_their_sizes(tracer, device):
    def around(model):
        def function(x, y):
            results = model(x * 2, y)
            return results["both"] + 1, results["half"].cos(), results["outer"][1:]

        return function

    fast = engine_for(uneven, device, *calls(2)[0])
    traced = TRACERS[tracer](around(fast.forward), copies_on(device, calls(2)[0]))
    given = calls(2)
    assert_close(observe(traced, given, device), observe(around(uneven), given, "cpu"))


def test_fake_results_have_formulas_for_sizes():
    fast = engine_for(uneven, "cpu", *calls(2)[0])
    program = exported(lambda x, y: fast(x, y), calls(2)[0])
    results = [node.meta["val"] for node in program.graph.output_node().args[0]]
    sizes = [x.shape[0].node.expr for x in results]
    for x, y in [(torch.ones(n, 3), torch.ones(m, 3)) for n, m in [(4, 4), (5, 9)]]:
        symbols = [
            node.meta["val"].shape[0].node.expr for node in program.graph.find_nodes(op="placeholder")[-2:]
        ]
        values = dict(zip(symbols, (len(x), len(y)), strict=True))
        assert [size.subs(values) for size in sizes] == [len(result) for result in uneven(x, y).values()]


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.eval()

    def forward(self, x, y):
        self.total.mul_(0.5).add_(x.sum(0))
        return y * self.total


class WritingTally(Tally):
    def forward(self, x, y):
        return super().forward(x, y.add_(self.total))


class Silent(Tally):
    def forward(self, x, y):
        y.add_(super().forward(x, x))


EFFECTS = {
    "none": lambda: Call(torch.mul),
    "state": Tally,
    "write": lambda: Call(lambda x, y: y.mul_(0.5).add_(x) * 2),
    "both": WritingTally,
    "no_result": Silent,
}


@tracers("make_fx", "functionalize", "jit", "export_functional", "aot")
@pytest.mark.parametrize("effect", EFFECTS)
def test_effects_are_neither_dropped_nor_reordered(effect, tracer, device):
    def around(model):
        def function(x, y):
            before = y + 1
            model(x, y)
            model(x, y)
            first = model(x, y)
            x.add_(1)
            second = model(x, y)
            return before, y + 1, y * 2 if first is None else second - 2 * first

        return function

    fast = engine_for(EFFECTS[effect](), device, *calls(2)[0])
    traced = TRACERS[tracer](around(fast.engine), copies_on(device, calls(2)[0]))
    fast.reset_state()
    given = calls(2)
    assert_close(observe(traced, given, device), observe(around(EFFECTS[effect]()), given, "cpu"))


@pytest.mark.parametrize("tracer", ["make_fx_symbolic", "jit", "export", "aot"])
def test_integers_and_sizes_that_depend_on_data(tracer, device):
    def model(x, n):
        return (x * n)[x > 0]

    def around(model):
        return lambda x: model(x, x.shape[0] + 1) + 1

    fast = engine_for(model, device, torch.randn(4, 3), 3)
    traced = TRACERS[tracer](around(fast), copies_on(device, calls(1)[0]))
    given = calls(1)
    assert_close(observe(traced, given, device), observe(around(model), given, "cpu"))


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
@pytest.mark.parametrize("tracer", ["make_fx_symbolic", "jit", "export", "aot"])
def test_a_model_that_runs_partly_in_pytorch_keeps_its_guards(tracer, device):
    def model(x, y):
        return y.add_(x.sin()).cos() + (1 if x.shape[0] % 3 == 1 else 2)

    example, shapes = copies_on(device, calls(2)[0]), (({0: Dim.AUTO},) * 2,)
    fast = kilnrt.compile(Call(model), example, dynamic_shapes=shapes, torch_executed_ops=["aten.sin"])
    traced = TRACERS[tracer](lambda x, y: fast(x, y), example)
    given = calls(2)
    assert_close(observe(traced, given, device), observe(model, given, "cpu"))
    # TorchScript turns every exception into its own.
    with pytest.raises(RuntimeError if tracer == "jit" else kilnrt.InputError, match="exported for"):
        traced(*torch.ones(2, 5, 3, device=device))


@pytest.mark.parametrize("tracer", ["make_fx", "make_fx_symbolic", "fx", "jit", "export"])
def test_a_graph_keeps_its_engine_alive(tracer):
    x = torch.randn(4, 3)
    engines = [engine_for(torch.sin, "cpu", x)]
    handle = weakref.ref(engines[0].engine._handle)
    traced = TRACERS[tracer](lambda x: engines[0].engine(x), (x,))
    engines.clear()
    gc.collect()
    assert_close(traced(x + 1), torch.sin(x + 1))
    del traced
    gc.collect()
    # The other tracers keep their latest graphs for themselves.
    assert handle() is None or tracer in ("jit", "export")


def test_a_graph_that_has_outlived_its_engine_says_so():
    x = torch.randn(4, 3)
    kept = pickle.dumps(make_fx(engine_for(torch.sin, "cpu", x).engine.__call__)(x))
    gc.collect()
    with pytest.raises(kilnrt.Error, match="has been freed"):
        pickle.loads(kept)(x)


def test_one_compiled_function_tells_sessions_and_methods_apart():
    x, y = calls(2)[0]
    first = engine_for(Tally(), "cpu", x, y)
    step = torch.compile(lambda one: one.methods["forward"](x, y), backend="aot_eager", fullgraph=True)
    pairs = [(first, Tally()), (first.session(), Tally())]
    for fast, model in [*pairs, pairs[0], *pairs]:
        assert_close(step(fast), model(x, y))


def test_a_dispatch_mode_sees_one_operator(device):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    x = torch.randn(4, 3, device=device)
    fast = engine_for(torch.sin, device, x)
    with Watcher():
        got, array = fast(x), fast(np.ones((2, 3), "f4"))
    assert seen == ["kilnrt.call.default"]
    assert_close([got, array], [x.sin(), torch.ones(2, 3).sin()])


def test_vmap_gives_eagers_answer_or_is_refused(device):
    x, y = copies_on(device, (torch.randn(4, 5, 3), torch.randn(4, 3)))
    fast = engine_for(uneven, device, y, y)
    assert_close(*(torch.vmap(model, (1, None))(x, y) for model in (fast, uneven)))
    with pytest.raises(kilnrt.UnsupportedError, match="vmap"):
        torch.vmap(engine_for(Tally(), device, y, y), (1, None))(x, y)


def test_derivatives_are_refused():
    x = torch.randn(4, 3)
    fast = engine_for(torch.sin, "cpu", x)

    def dual(model):
        with forward_ad.dual_level():
            model(forward_ad.make_dual(x, x))

    ways = [
        dual,
        lambda model: model(x.clone().requires_grad_()),
        lambda model: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model: torch.func.grad(lambda x: torch.vmap(model)(x[None]).sum())(x),
        lambda model: torch.func.jvp(model, (x,), (x,)),
    ]
    for model in (fast, make_fx(fast)(x)):
        for way in ways:
            with torch.enable_grad(), pytest.raises(kilnrt.InputError, match="only infers"):
                way(model)


def test_bad_arguments_are_refused_while_tracing():
    x, y = calls(2)[0]
    fast = engine_for(EFFECTS["write"](), "cpu", x, y)
    for function, cause in [
        (lambda x, y: fast(x.double(), y), "expected float32"),
        (lambda x, y: fast(x[:, :2], y), "expected float32"),
        (lambda x, y: fast(np.ones((4, 3), "f4"), y), "expected a torch tensor"),
        (lambda x, y: fast(y[1:], y[:-1]), "shares memory"),
    ]:
        with pytest.raises(kilnrt.InputError, match=cause):
            make_fx(function, tracing_mode="fake")(x, y)
    make_fx(lambda y: fast(y[:2], y[2:]), tracing_mode="fake")(y)
    with pytest.raises(kilnrt.InputError, match="dtype|float32"):
        torch.compile(lambda x, y: fast(x.double(), y), backend="eager")(x, y)


@torch._dynamo.config.patch(recompile_limit=2)
def test_a_graph_may_end_at_a_call():
    x = torch.randn(4, 3)
    first = engine_for(lambda x: x[x > 0], "cpu", x)
    # More engines than Dynamo compiles one frame for.
    sessions = [first.session() for _ in range(4)]
    step = torch.compile(lambda fast, x: fast(x * 2) + 1, backend="eager")
    for fast in sessions * 2:
        x = torch.randn(4, 3)
        assert_close(step(fast, x), x[x > 0] * 2 + 1)


def test_nested_arguments_and_results_in_a_compiled_function():
    args, kwargs = nested_arguments()
    fast = kilnrt.compile(Nested().eval(), args, kwarg_inputs=kwargs)
    got, want = (model(*args, **kwargs) for model in (compiled("eager")(fast, None), Nested()))
    assert_close([got["pair"], got["rest"][0]], [want["pair"], want["rest"][0]])


@pytest.mark.parametrize("tracer", ["make_fx_symbolic", "dynamo"])
def test_a_symbolic_number_may_stand_for_a_fixed_one(tracer):
    def model(x, rows, zero):
        return rows / (x * zero)

    x = torch.randn(4, 3)
    fast = kilnrt.compile(Call(model), [x, 4, -0.0])
    traced = TRACERS[tracer](lambda x: fast(x, x.shape[0], -0.0), (x,))
    assert_close(traced(x), model(x, 4, -0.0))
    with pytest.raises(kilnrt.InputError, match="expected -0.0"):
        fast(x, 4, 0.0)


def test_numpy_arrays_in_a_compiled_function():
    fast = engine_for(torch.sin, "cpu", torch.randn(4, 3))
    x = np.ones((2, 3), "f4")
    np.testing.assert_allclose(torch.compile(lambda x: fast(x * 2), backend="eager")(x), np.sin(x * 2), 1e-5)
