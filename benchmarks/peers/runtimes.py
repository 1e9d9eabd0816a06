"""Peers in ONNX Runtime and OpenVINO, from graphs in ONNX's text form. Neither may send telemetry."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Run
from benchmarks.peers.problem import Peers, Problem, copy, required
from lowering.cpus import host

# Both would report that they were imported. Without its telemetry package, OpenVINO takes a stub that does nothing.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
onnx, onnxruntime, openvino = required("onnx"), required("onnxruntime"), required("openvino")
onnxruntime.disable_telemetry_events()


@dataclass(frozen=True)
class Graph:
    inputs: str
    """Their names. One that ends in `!` is a weight: a constant, which a runtime may pack beforehand."""
    nodes: str
    """They compute `y`."""
    arranged: Callable[..., Any] = lambda *arrays: arrays
    """The inputs from the row's arrays, outside the time."""
    shape: tuple[int, ...] | None = None
    """That of `y`, if the row's result is a reshape of it."""

    def model(self, problem: Problem) -> tuple[bytes, dict[str, Any]]:
        """With the inputs that each call must be given."""

        def declared(name: str, dtype: Any, shape: Any) -> Any:
            return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)

        graph, (result,) = onnx.parser.parse_graph(f"row () => () {{ {self.nodes} }}"), problem.results
        arrays = dict(zip(self.inputs.split(), self.arranged(*map(np.asarray, problem.arrays)), strict=True))
        fed = {name: copy(x) for name, x in arrays.items() if not name.endswith("!")}
        graph.input.extend(declared(name, x.dtype, x.shape) for name, x in fed.items())
        graph.initializer.extend(onnx.numpy_helper.from_array(arrays[own], own[:-1]) for own in arrays.keys() - fed)
        graph.output.append(declared("y", result.dtype, self.shape or result.shape))
        sets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
        return onnx.helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString(), fed


def _session(graph: Graph, problem: Problem) -> Run | None:
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        return None  # the others are held to AVX2, and it cannot be
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = host().cores, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    model, fed = graph.model(problem)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()

    def run() -> Any:
        (y,) = problem.new_results()
        for name, x in fed.items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("y", "cpu", 0, y.dtype.type, graph.shape or y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        return y

    return run


def in_onnx_runtime(graph: Graph, name: str = "ONNX Runtime") -> Peers:
    return {name: functools.partial(_session, graph)}


@functools.cache
def _core() -> Any:
    return openvino.Core()


def _shared(x: np.ndarray[Any, Any]) -> Any:
    if x.dtype == jnp.bfloat16:
        return openvino.Tensor(x.view(np.float16), openvino.Shape(x.shape), openvino.Type.bf16)
    return openvino.Tensor(x, shared_memory=True)


def openvino_run(model: Any, arrays: list[Any], problem: Problem, **settings: Any) -> Run:
    """It computes in f32 unless the row is in bf16, and rounds no activation unless the `settings` say so."""
    defaults: Mapping[str, Any] = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": host().cores,
        "INFERENCE_PRECISION_HINT": "bf16" if arrays[0].dtype == jnp.bfloat16 and host().has("avx512bf16") else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that calls every contestant
    }
    request = _core().compile_model(model, "CPU", {**defaults, **settings}).create_infer_request()
    for number, x in enumerate(arrays):
        request.set_input_tensor(number, _shared(x))
    shape = tuple(model.output(0).shape)

    def run(_kept_alive: list[Any]) -> Any:
        (y,) = problem.new_results()
        request.set_output_tensor(_shared(y.reshape(shape)))
        request.infer(share_outputs=True)
        return y

    return functools.partial(run, arrays)


def in_openvino(graph: Graph, name: str = "OpenVINO", **settings: Any) -> Peers:
    def prepare(problem: Problem) -> Run:
        model, fed = graph.model(problem)
        return openvino_run(_core().read_model(model), list(fed.values()), problem, **settings)

    return {name: prepare}


def in_runtimes(graph: Graph) -> Peers:
    return in_onnx_runtime(graph) | in_openvino(graph)
