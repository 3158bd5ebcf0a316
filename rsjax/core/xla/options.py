"""The compiler's options for a sweep's programs on each platform."""

import os
from typing import Any

import jax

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


def compile_for(lowered: Any, platform: str, **more: Any) -> Any:
    """Compile a lowered program. On a GPU it gets `more` options, and none that the user has set in XLA_FLAGS.

    On a CPU, jaxlib 0.10 drops the barriers of `materialise` before it fuses, which costs up to four times the time.
    Told to keep them, it refuses the few programs that have one in a very small loop, and those are compiled as usual.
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
