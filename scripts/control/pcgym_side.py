"""A task of pc-gym and its oracle, run by a Python that has them. It reads and answers one line of JSON at a time."""

import json
import os
import sys

import numpy as np
from pcgym import make_env
from pcgym.oracle import oracle

answers = os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the solver prints

task = json.loads(sys.stdin.readline())
size = len(task["start"]) + len(task["targets"])
options = {
    "model": task["model"],
    "N": task["steps"] + 2,
    "tsim": task["step"] * (task["steps"] + 2),
    "x0": np.append(task["start"], np.zeros(len(task["targets"]))),
    "SP": {name: np.zeros(task["steps"] + 2) for name in task["targets"]},
    "a_space": dict(zip(("low", "high"), np.array(task["bounds"], float).T, strict=True)),
    "o_space": {"low": np.zeros(size), "high": np.full(size, 1000.0)},
    "normalise_a": False,
    "normalise_o": False,
}
env = make_env(options)
env.reset()
limited = {"constraints": {name: [x] for name, x in task["ceilings"].items()}, "done_on_cons_vio": False}
limited |= {"cons_type": {name: ["<="] for name in task["ceilings"]}, "r_penalty": False}
planner = oracle(make_env, options | limited, {"N": task["horizon"], "Q": np.diag(task["weights"])})
mpc, _ = planner.setup_mpc()
mpc.x0 = np.array(task["start"])
mpc.set_initial_guess()

for line in sys.stdin:
    request, state = json.loads(line), env.state[: len(task["start"])]
    if "actions" in request:
        answer = env.step(np.array(request["actions"]))[0][: len(state)]
    else:
        for name, target in zip(task["targets"], request["targets"], strict=True):
            planner.env_params["SP"][name][:] = target
        answer = mpc.make_step(state.copy()).ravel()
    print(json.dumps(answer.tolist()), file=answers, flush=True)
