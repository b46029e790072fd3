"""Turns Torch-TensorRT's settings into kilnrt.compile's. docs/migration.md says what each does."""

import difflib
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from . import compiler
from .errors import InputError

# They tune TensorRT's builder or runtime, or ask for what is always so here.
IGNORED = frozenset(
    """assume_dynamic_shape_support attn_bias_is_causal autocast_max_depth_of_reduction cache_built_engines
    cpu_memory_budget custom_engine_cache debug decompose_attention disabled_constant_fold_exclusions
    dla_global_dram_size dla_local_dram_size dla_sram_size dynamically_allocate_resources
    enable_experimental_decompositions enable_resource_partitioning engine_cache_dir
    engine_cache_size engine_capability fallback_data_dependent_ops hardware_compatible immutable_weights
    l2_limit_for_tiling lazy_engine_init make_refittable max_aux_streams num_avg_timing_iters
    offload_module_to_cpu pass_through_build_failures refit_identical_engine_weights reuse_cached_engines
    sparse_weights strict strip_engine_weights tiling_optimization_level timing_cache_path truncate_double
    truncate_long_and_double use_complex_decomposition use_distributed_mode_trace use_fast_partitioner
    use_fp32_acc use_python_runtime version_compatible workspace_size""".split()  # noqa: SIM905
)
TRANSLATED = frozenset(
    {
        "autocast_calibration_dataloader",
        "autocast_excluded_node_names",
        "autocast_excluded_nodes",
        "autocast_excluded_ops",
        "autocast_low_precision_type",
        "autocast_max_output_threshold",
        "disable_tf32",
        "enable_autocast",
        "enable_weight_streaming",
        "enabled_precisions",
        "optimization_level",
        "use_explicit_typing",
    }
)
_DEFAULT_THRESHOLD = 512
_OWN = frozenset(inspect.signature(compiler.compile).parameters) - {"model", "inputs"}


def check_names(given: Collection[str], known: Collection[str], what: str = "setting") -> None:
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(str(name), known, 1, cutoff=0)
            raise InputError(f"there is no {what} {name!r}; did you mean {nearest!r}?")


def translate(settings: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """The arguments of kilnrt.compile that the settings amount to. Those in `also` pass through."""
    check_names(settings, {*_OWN, *TRANSLATED, *IGNORED, *also})
    own = {name: value for name, value in settings.items() if name in {*_OWN, *also} and value is not None}
    if settings.get("disable_tf32"):
        own["allow_tf32"] = False
    if settings.get("enable_weight_streaming"):
        own.setdefault("weight_budget", "auto")
    if (settings.get("optimization_level") or 0) >= 4:
        own["thorough_tuning"] = True

    allowed = () if settings.get("use_explicit_typing") else settings.get("enabled_precisions") or ()
    if settings.get("enable_autocast"):
        allowed = [settings.get("autocast_low_precision_type")]
    names = {
        str(one).removeprefix("torch.") for one in (allowed if isinstance(allowed, Collection) else [allowed])
    }
    for half in ("float16", "bfloat16"):
        if half in names:
            own.setdefault("precision", half)
    return _autocast_exclusions(settings) | own if settings.get("enable_autocast") else own


def _autocast_exclusions(settings: Mapping[str, Any]) -> dict[str, Any]:
    batches, threshold = (
        settings.get("autocast_calibration_dataloader"),
        settings.get("autocast_max_output_threshold"),
    )
    given = [settings.get(f"autocast_excluded_{name}") or () for name in ("nodes", "node_names")]
    own = {
        "float32_ops": settings.get("autocast_excluded_ops") or None,
        "float32_nodes": [p for each in given for p in ([each] if isinstance(each, str) else each)] or None,
        "float32_above": _DEFAULT_THRESHOLD if threshold is None and batches is not None else threshold,
        "calibration": batches,
    }
    return {name: value for name, value in own.items() if value is not None}


def show(report: Any, dryrun: Any) -> None:
    """Prints a dry run's report, and writes it too if `dryrun` is a path."""
    print(report)
    if isinstance(dryrun, str | os.PathLike):
        Path(dryrun).write_text(f"{report}\n")
