"""A stored policy or model as an ONNX file, by jax2onnx. Each is tried in ONNX Runtime before it is written."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from environments.blame import raised
from worldmodel.errors import InputError
from worldmodel.exporting.noise import GivenNoise
from worldmodel.exporting.steps import Arrays, Exportable, model_step, policy_step
from worldmodel.extras import require_extra
from worldmodel.maths.medians import quiet_key
from worldmodel.models.contract import TrainedModel
from worldmodel.results.files import replacing
from worldmodel.results.outputs import check_output, files_read
from worldmodel.trained.stored import StoredRun, require_finite, require_policy

TOLERANCE = 1e-3  # of an output's size; a wrong operation is far beyond it, and rounding far below


def export_onnx(stored: StoredRun, path: Path, part: str | None, run: int, member: int | None, overwrite: bool) -> None:
    for module in ("jax2onnx", "onnxruntime"):
        require_extra(module, "onnx", "an ONNX file")
    check_output(path, (), "export", overwrite, files_read([stored.folder.path]))
    policy = stored.policy(run, member)
    config = policy.setup.config
    if (part := part or ("policy" if config.agent.has_policy else "model")) not in ("policy", "model"):
        raise InputError(f"--part must be policy or model, not {part}")
    if part == "policy":
        require_policy(policy.setup, stored.folder.path)
        if getattr(policy.setup.agent, "planner", None):
            raise InputError(
                "this run acts by a planner's search, which cannot be exported; --part model exports its model"
            )
    elif not isinstance(policy.setup.agent.model, TrainedModel):
        raise InputError("--part model: this run has no learned model")
    require_finite(policy, run)

    graph, _ = converted((policy_step if part == "policy" else model_step)(policy, quiet_key()))
    columns = {name: getattr(config.dataset, name, None) for name in ("observations", "actions")}
    for name, value in ({"part": part} | {name: json.dumps(x) for name, x in columns.items() if x}).items():
        graph.metadata_props.add(key=name, value=value)
    with replacing(path, "export") as file:
        file.write(graph.SerializeToString())


def converted(step: Exportable) -> tuple[Any, np.ndarray]:
    """The graph, in which every array has a first axis `B`; and the `noise` [K] that the step's own key draws."""
    names, outputs = list(step.examples), list(jax.eval_shape(step.function, step.examples))
    outputs.sort(key=lambda name: (not name.startswith(("action", "next_observation")), name == "next_memory"))

    def in_order(*arrays: Any) -> list[Any]:
        found = step.function(dict(zip(names, arrays, strict=True)))
        return [found[name] for name in outputs]

    function = GivenNoise(in_order, list(step.examples.values()))
    examples = step.examples | ({"noise": function.draws} if function.draws.size else {})
    for talkative in ("jax2onnx", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    right = [np.asarray(x, float) for x in jax.jit(in_order)(*step.examples.values())]
    for convert in (_for_a_batch, _row_by_row):
        try:
            graph = convert(function, examples, outputs)
            for name, values, own in zip(outputs, _in_onnx_runtime(graph, examples), right, strict=True):
                if values.shape != (2, *own.shape) or not np.abs(values - own).max() <= TOLERANCE * max(
                    np.abs(own).max(), 1
                ):
                    raise ValueError(f"its {name} differs from ours")
        except Exception as error:
            failure = error
        else:
            graph.producer_name = "worldmodel"
            return graph, function.draws
    raise InputError(f"jax2onnx cannot convert this run's networks: {raised(failure)}") from failure


def _for_a_batch(function: GivenNoise, examples: Arrays, outputs: list[str]) -> Any:
    """The plainest graph. But jax2onnx cannot give every operation a batch of unknown size."""
    from jax2onnx import to_onnx

    specs = [jax.ShapeDtypeStruct(("B", *x.shape), x.dtype) for x in examples.values()]
    return to_onnx(jax.vmap(function), specs, input_names=list(examples), output_names=outputs)


def _row_by_row(function: GivenNoise, examples: Arrays, outputs: list[str]) -> Any:
    """The graph of one row, as the body of a `Scan`."""
    from jax2onnx import to_onnx
    from onnx import helper

    model = to_onnx(function.__call__, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in examples.values()])

    def batched(names: Iterable[str], values: Any) -> list[Any]:
        types = [x.type.tensor_type for x in values]
        return [
            helper.make_tensor_value_info(name, x.elem_type, ["B", *(axis.dim_value for axis in x.shape.dim)])
            for name, x in zip(names, types, strict=True)
        ]

    scan = helper.make_node("Scan", list(examples), outputs, body=model.graph, num_scan_inputs=len(examples))
    ends = batched(examples, model.graph.input), batched(outputs, model.graph.output)
    model.graph.CopyFrom(helper.make_graph([scan], "rows", *ends))
    return model


def _in_onnx_runtime(graph: Any, examples: Arrays) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {name: np.stack([x, x]) for name, x in examples.items()})
