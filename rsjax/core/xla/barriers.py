"""Optimisation barriers, and the option under which XLA honours them."""

import os
from typing import Any, TypeVar

import jax

from rsjax.core.xla.target import for_cpu

_GPU_OPTIONS = {
    # With WHILE, a loop's condition is tested on the device, within one CUDA graph.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,  # A whole loop counts as one launch.
    # This pass leads to copies whose offsets the host works out, and a loop that has one cannot be part of a graph.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
    # Scattered additions get a fixed order, and no kernel is chosen by timing it.
    "xla_gpu_exclude_nondeterministic_ops": True,
    # Without timings, Triton has no way to choose its tiles. cuBLAS does the products.
    "xla_gpu_enable_triton_gemm": False,
}

T = TypeVar("T")


def materialise(tree: T) -> T:
    """The same values, computed once and stored in memory.

    This is an optimisation barrier. Without it XLA fuses a cheap-looking producer into each of its readers, and repeats
    it for every element that they read. On a GPU it does nothing, since a barrier there costs a kernel of its own.
    """
    return jax.lax.optimization_barrier(tree) if for_cpu() else tree


def compile_for(lowered: Any, platform: str, **more: Any) -> Any:
    """Compile a lowered program so that the barriers of `materialise` hold.

    jaxlib 0.10 drops them on CPU before it fuses, which costs up to four times the time. Told to keep them, it refuses
    the few programs that have one in a very small loop, and those are compiled as usual.
    """
    if platform == "gpu":
        flags = os.environ.get("XLA_FLAGS", "")
        return lowered.compile({name: value for name, value in _GPU_OPTIONS.items() if name not in flags} | more)
    if platform == "cpu" and jax.__version_info__ < (0, 11):
        try:
            return lowered.compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        except jax.errors.JaxRuntimeError as error:
            if "opt-barrier" not in str(error):
                raise
    return lowered.compile()
