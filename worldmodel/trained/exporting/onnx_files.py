"""A stored policy or model as an ONNX file, by jax2onnx. Each is tried in ONNX Runtime before it is written."""

import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from environments.names import raised
from worldmodel.errors import InputError, require_extra
from worldmodel.maths.distributions import quiet_key
from worldmodel.models.contract import is_learned
from worldmodel.results.fitted import read_fitted, refuse_blurred
from worldmodel.results.outputs import check_output, files_read
from worldmodel.runtime.files import replacing
from worldmodel.trained.exporting.noise import GivenNoise
from worldmodel.trained.exporting.steps import TRIED_ROWS, Arrays, Exportable, model_step, policy_step
from worldmodel.trained.stored import StoredRun, require_finite, require_policy

TOLERANCE = 1e-4  # of the range that an entry of an output covers
ROUNDING = 1e-6  # of its size: a few steps of float32
TRIED_STEPS = 4
_TRACED_DTYPES = (bool, np.uint8, np.int32, np.float32)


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
    elif not is_learned(policy.setup.agent.model):
        raise InputError("--part model: this run has no learned model")
    refuse_blurred(stored.results["config"], "a file")
    require_finite(policy, run)

    graph, _ = converted((policy_step if part == "policy" else model_step)(policy, quiet_key()))
    columns = {name: getattr(config.dataset, name, None) for name in ("observations", "actions", "inputs")}
    fitted = read_fitted(stored.begun_from or stored.folder)
    step = {"step": str(fitted["step"])} if fitted and fitted["step"] else {}
    for name, value in ({"part": part} | step | {name: json.dumps(x) for name, x in columns.items() if x}).items():
        graph.metadata_props.add(key=name, value=value)
    with replacing(path, "export") as file:
        file.write(graph.SerializeToString())


def converted(step: Exportable) -> tuple[Any, np.ndarray]:
    """The graph, in which every array has a first axis `B`; and the `noise` [K] that the step's own key draws."""
    examples = _for_jax(step.examples)
    names, outputs = list(examples), list(jax.eval_shape(step.function, examples))
    outputs.sort(key=lambda name: (not name.startswith(("action", "next_observation")), name == "next_memory"))

    def in_order(*arrays: Any) -> list[Any]:
        found = step.function(dict(zip(names, arrays, strict=True)))
        return [found[name] for name in outputs]

    function = GivenNoise(in_order, list(examples.values()))
    examples |= {"noise": function.draws} if function.draws.size else {}
    for talkative in ("jax2onnx", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    rows, right = _trial(step, in_order, function, outputs)
    for convert in (_for_a_batch, _row_by_row):
        try:
            graph = convert(function, examples, outputs)
            _cast_inputs(graph, step.examples)
            _compare(dict(zip(outputs, _in_onnx_runtime(graph, rows), strict=True)), right)
        except Exception as error:
            failure = error
        else:
            graph.producer_name = "worldmodel"
            return graph, function.draws
    raise InputError(f"jax2onnx cannot convert this run's networks: {raised(failure)}") from failure


def _for_jax(arrays: Arrays) -> Arrays:
    """JAX has no 64-bit numbers, and ONNX Runtime few operations on small ones. The agent reads both as float32."""
    return {name: x if x.dtype in _TRACED_DTYPES else x.astype(np.float32) for name, x in arrays.items()}


def _cast_inputs(model: Any, examples: Arrays) -> None:
    """Let the file take the dtypes that `_for_jax` replaced."""
    from onnx import TensorProto, helper

    for given in model.graph.input:
        if given.name in examples and (dtype := examples[given.name].dtype) not in _TRACED_DTYPES:
            cast = f"{given.name}.as_float32"
            _rename_input(model.graph, given.name, cast)
            model.graph.node.insert(0, helper.make_node("Cast", [given.name], [cast], to=TensorProto.FLOAT))
            given.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)


def _rename_input(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            _rename_input(attribute.g, old, new)


def _trial(
    step: Exportable, original: Callable[..., Any], function: GivenNoise, outputs: list[str]
) -> tuple[Arrays, Arrays]:
    """Different inputs [TRIED_ROWS, ...], and our outputs for them. They are episodes of a few steps each.

    Every other row has noise of its own. The rest have the key's, and so try the original function too.
    """
    random = np.random.default_rng(0)
    rows = {}
    for name, example in step.examples.items():
        shape = (TRIED_ROWS, *example.shape)
        made_up = random.normal(size=shape) if example.dtype.kind == "f" else random.integers(0, 2, shape)
        rows[name] = (step.rows or {}).get(name, made_up).astype(example.dtype)
    if reals := [name for name in rows if name.startswith("observation") and rows[name].dtype.kind == "f"]:
        rows[reals[0]].reshape(TRIED_ROWS, -1)[TRIED_STEPS + 1, 0] = np.nan  # a missing reading, in mid-episode
    noise = random.random((TRIED_ROWS, function.draws.size), np.float32)
    noise[::2] = function.draws
    with_the_key, with_noise = jax.jit(original), jax.jit(function.__call__)
    found: list[Arrays] = []
    with jax.default_matmul_precision("highest"):  # an accelerator would round more than ONNX Runtime does
        for row in range(TRIED_ROWS):
            if "memory" in rows:
                rows["memory"][row] = found[-1]["next_memory"] if row % TRIED_STEPS else 0
            given = _for_jax({name: values[row] for name, values in rows.items()}).values()
            values = with_noise(*given, noise[row]) if noise.size and row % 2 else with_the_key(*given)
            found.append(dict(zip(outputs, values, strict=True)))
    right = {name: np.stack([each[name] for each in found]) for name in outputs}
    return rows | ({"noise": noise} if noise.size else {}), right


def _compare(found: Arrays, right: Arrays) -> None:
    """Each entry is held to its own scale, so that a large one hides no error in a small one."""
    wrong = {}
    for name, own in right.items():
        if found[name].shape != own.shape:
            raise ValueError(f"its {name} has the shape {found[name].shape}, and ours {own.shape}")
        own = own.astype(float)
        spread = np.nan_to_num(np.fmax.reduce(own) - np.fmin.reduce(own))
        allowed = TOLERANCE * spread + ROUNDING * (1 + np.abs(own))
        is_right = (np.abs(found[name] - own) <= allowed) | (np.isnan(found[name]) & np.isnan(own))
        wrong[name] = ~is_right.reshape(len(own), -1).all(axis=1)
    is_finite = all(np.isfinite(found[name][np.isfinite(own)]).all() for name, own in right.items())
    # Rounding may decide a near tie the other way, in one row.
    if np.any(list(wrong.values()), axis=0).sum() > 1 or not is_finite:
        raise ValueError(f"its {max(wrong, key=lambda name: wrong[name].sum())} differs from ours")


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


def _in_onnx_runtime(graph: Any, rows: Arrays) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a failure is raised as well
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, rows)
