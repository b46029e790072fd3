"""Runs PyTorch's OpInfo suite through kilnrt.compile and counts the outcomes.

    python tests/python/opinfo.py [--device cuda] [--dtype float32] [--samples 12] [--jobs 4] [NAME ...]

Export is the main cost, so the samples of an entry share one graph. The exit status is 1 if any entry fails.
"""

import argparse
import copy
import faulthandler
import functools
import itertools
import logging
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kilnrt

DTYPES = ("float32", "float16", "int64", "bool")
MATCH, SHAPES, UNSUPPORTED, NO_EXPORT, FAILURE = OUTCOMES = (
    "match",
    "random",  # the values are random or uninitialised: shapes and types match
    "unsupported",
    "does not export",
    "failure",
)
FORMS = {
    "traced": "as torch.export writes it",
    "core": "decomposed to Core ATen",
    "dynamic": "with symbolic sizes",
    "extreme": "from the suite's reference inputs, which have NaNs, infinities and mixed types",
}
RTOL = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
RTOL |= {torch.complex128: RTOL[torch.float64], torch.complex64: RTOL[torch.float32]}
UNINITIALISED = ("empty", "new_empty")
UNSTABLE = ("sort", "argsort", "topk", "kthvalue")  # the order of equal elements is not defined
LONGEST_STABLE_ROW = 16  # beyond it, eager's mode may name any occurrence of its value
PATIENCE = 600  # seconds for one entry
LARGEST_INPUT = 100_000  # elements; a few samples are far larger, and only cost time


@dataclass(frozen=True)
class Recipe:
    """How the samples of an entry become a program."""

    device: str = "cpu"
    samples: int = 12
    seed: int = 0
    form: str = "traced"

    @property
    def place(self):
        return "cuda" if self.device == "cuda" else "cpu"


@functools.cache
def entries():
    # The import would forbid later tests to set PyTorch's flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as suite

    # The suite reseeds PyTorch around random operators, which would hide that they are random.
    suite.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {entry.full_name: entry for entry in suite.op_db}


def names_for(dtype, device):
    return [name for name, entry in entries().items() if entry.supports_dtype(getattr(torch, dtype), device)]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Calls(torch.nn.Module):
    """Calls an operator once for each sample. The samples' tensors are the module's inputs."""

    def __init__(self, op, samples):
        super().__init__()
        self.call, self.samples = op, samples

    def forward(self, *tensors):
        supply = iter(tensors)
        samples = tree_map_only(torch.Tensor, lambda _: next(supply), self.samples)
        return [self.call(*args, **kwargs) for args, kwargs in samples]


def fresh(tensors):
    """Copies that keep their strides and offsets, and share no memory."""
    return tuple(copy.deepcopy(tensor) for tensor in tensors)


def observe(function, inputs):
    """Every result, and then every input as the call left it."""
    inputs = fresh(inputs)
    return tree_leaves(function(*inputs)) + list(inputs)


def generator_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


def is_usable(entry, sample):
    args, kwargs = sample
    if any(tensor.numel() > LARGEST_INPUT for tensor in tensors_in(sample)):
        return False
    if entry.name in UNSTABLE and not kwargs.get("stable") and len(args[0].unique()) < args[0].numel():
        return False
    if entry.name == "mode" and max(args[0].shape, default=0) > LONGEST_STABLE_ROW:
        return False
    try:
        observe(Calls(entry.op, [sample]), tensors_in(sample))
    except Exception:
        return False
    return True


def choose_samples(entry, dtype, recipe):
    """The first sample and a seeded draw of the rest, leaving out those that eager PyTorch rejects."""
    torch.manual_seed(recipe.seed)
    source = entry.reference_inputs if recipe.form == "extreme" else entry.sample_inputs
    pool = [((s.input, *s.args), dict(s.kwargs)) for s in source(recipe.place, getattr(torch, dtype))]
    rest = pool[1:]
    random.Random(f"{entry.full_name} {dtype} {recipe.seed}").shuffle(rest)
    return list(itertools.islice((s for s in pool[:1] + rest if is_usable(entry, s)), recipe.samples))


def try_export(op, samples, form):
    inputs = fresh(tensors_in(samples))
    sizes = (
        (tuple([torch.export.Dim.AUTO] * x.ndim for x in inputs),) if form == "dynamic" and inputs else None
    )
    try:
        program = torch.export.export(Calls(op, samples), inputs, dynamic_shapes=sizes)
        return program.run_decompositions() if form == "core" else program
    except Exception:
        return None


@dataclass
class Case:
    program: torch.export.ExportedProgram
    inputs: tuple
    expected: list
    precise: list  # the same in float64: eager's own rounding can exceed the tolerance
    exact: list  # for each expected value, whether its elements are determined


def expectations(entry, samples, device):
    results, inputs_after = [], []
    for sample in samples:
        inputs, module = tensors_in(sample), Calls(entry.op, [sample])
        before = generator_state(device)
        expected = observe(module, inputs)
        exact = torch.equal(before, generator_state(device)) and not entry.name.startswith(UNINITIALISED)
        try:
            precise = observe(module, [x.double() if x.is_floating_point() else x for x in inputs])
        except Exception:
            precise = expected
        rows = [(e, p, exact) for e, p in zip(expected, precise, strict=True)]
        results += rows[: len(rows) - len(inputs)]
        inputs_after += rows[len(rows) - len(inputs) :]
    return [[row[column] for row in results + inputs_after] for column in range(3)]


def case_of(entry, samples, recipe):
    """The samples that export, as one program; None if there are none."""
    program = try_export(entry.op, samples, recipe.form)
    if program is None and len(samples) > 1:
        samples = [sample for sample in samples if try_export(entry.op, [sample], recipe.form)]
        program = try_export(entry.op, samples, recipe.form)
    if program is None or not samples:
        return None
    return Case(program, fresh(tensors_in(samples)), *expectations(entry, samples, recipe.place))


def make_case(name, dtype, recipe):
    entry = entries()[name]
    return case_of(entry, choose_samples(entry, dtype, recipe), recipe)


def cached_case(folder, name, dtype, recipe):
    stem = f"{name}-{dtype}-{recipe.place}_{recipe.form}-{recipe.samples}-{recipe.seed}"
    data, archive = folder / f"{stem}.pt", folder / f"{stem}.pt2"
    if data.exists():
        fields = torch.load(data)
        return fields and Case(torch.export.load(archive), *fields)
    case = make_case(name, dtype, recipe)
    try:
        if case:
            torch.export.save(case.program, archive)
        torch.save(case and (case.inputs, case.expected, case.precise, case.exact), data)
    except Exception:
        data.unlink(missing_ok=True)  # PyTorch cannot save everything that it can export
    return case


def difference(got, expected, precise, exact):
    """How one value differs from eager's, or None."""
    if not isinstance(expected, torch.Tensor):
        same = type(got) is type(expected) and (got == expected or (got != got and expected != expected))
        return None if same else f"{got!r} instead of {expected!r}"
    if not isinstance(got, torch.Tensor):
        return f"{got!r} instead of a tensor"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if not exact:
        return None
    got, rtol = got.to(expected.device), RTOL.get(expected.dtype, 0)
    close = functools.partial(torch.isclose, rtol=rtol, atol=rtol / 4, equal_nan=True) if rtol else torch.eq
    right = close(got, expected)
    if rtol and precise.shape == expected.shape:
        right |= close(got, precise.to(expected.dtype))
        right |= (got - precise).abs() < (expected - precise).abs().nan_to_num(0, 0)
    if right.all():
        return None
    ours, theirs = got[~right], expected[~right]
    return f"{len(ours)} of {list(got.shape)}: {ours[0].item()} instead of {theirs[0].item()}"


def first_difference(function, case):
    got = observe(function, case.inputs)
    if hasattr(function, "synchronize"):
        function.synchronize()  # a GPU reports a bad index only then
    if len(got) != len(case.expected):
        return f"{len(got)} values instead of {len(case.expected)}"
    for index, row in enumerate(zip(got, case.expected, case.precise, case.exact, strict=True)):
        if found := difference(*row):
            return f"value {index}: {found}"
    return None


def judge(case, device):
    """The outcome, and the reason for it."""
    if case is None:
        return NO_EXPORT, ""
    try:
        found = first_difference(
            kilnrt.compile(case.program, device=device, require_full_compilation=True), case
        )
    except kilnrt.UnsupportedError as error:
        return UNSUPPORTED, str(error)
    except Exception as error:
        return FAILURE, f"{type(error).__name__}: {error}"
    if found is None:
        return MATCH if all(case.exact) else SHAPES, ""
    if first_difference(case.program.module(), case) == found:
        return NO_EXPORT, f"PyTorch's exported program itself differs from eager: {found}"
    return FAILURE, found


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False


def run_entry(name, dtype, recipe, cache):
    case = cached_case(cache, name, dtype, recipe) if cache else make_case(name, dtype, recipe)
    outcome, reason = judge(case, recipe.device)
    if outcome == UNSUPPORTED and "no converter" not in reason:
        # Refusing the arguments of one sample must not hide a wrong answer for another.
        for sample in choose_samples(entries()[name], dtype, recipe):
            alone = judge(case_of(entries()[name], [sample], recipe), recipe.device)
            if alone[0] == FAILURE:
                return alone
    return outcome, reason


def run_or_exit(*arguments):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        return run_entry(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


def run_isolated(tasks, recipe, options, counts):
    """Works through the shared iterator in a child process, so that a crash costs one entry."""

    def start():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten)

    worker = start()
    for name, dtype in tasks:
        try:
            outcome, reason = worker.submit(run_or_exit, name, dtype, recipe, options.cache).result()
        except BrokenProcessPool:
            outcome, reason, worker = FAILURE, "the process crashed or hung", start()
        counts[dtype, outcome] += 1
        if outcome == FAILURE or options.verbose:
            print(f"{outcome}: {name} {dtype} {' '.join(reason.split())[:300]}", flush=True)
    worker.shutdown()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only these entries")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "cuda-emulated"])
    forms = "; ".join(f"{form}: {meaning}" for form, meaning in FORMS.items())
    parser.add_argument("--form", default="traced", choices=FORMS, help=forms)
    parser.add_argument("--dtype", action="append", help=f"may be repeated; default: {', '.join(DTYPES)}")
    parser.add_argument("--samples", type=int, default=12, help="the most samples of an entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cache", type=Path, help="a folder that keeps exported programs between runs")
    parser.add_argument("--verbose", action="store_true", help="print every entry, not only the failures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(entries()):
        parser.error(f"no such entry: {', '.join(sorted(unknown))}")
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)

    recipe = Recipe(options.device, options.samples, options.seed, options.form)
    dtypes = options.dtype or DTYPES
    tasks = [(name, dtype) for dtype in dtypes for name in names_for(dtype, recipe.place)]
    tasks = iter([task for task in tasks if not options.names or task[0] in options.names])
    tallies = [Counter() for _ in range(options.jobs)]
    with ThreadPoolExecutor(options.jobs) as threads:
        list(threads.map(functools.partial(run_isolated, tasks, recipe, options), tallies))

    counts = sum(tallies, Counter())
    print(f"{'':10}" + "".join(f"{outcome:>17}" for outcome in OUTCOMES))
    for dtype in dtypes:
        print(f"{dtype:10}" + "".join(f"{counts[dtype, outcome]:17}" for outcome in OUTCOMES))
    return 1 if any(counts[dtype, FAILURE] for dtype in dtypes) else 0


if __name__ == "__main__":
    sys.exit(main())
