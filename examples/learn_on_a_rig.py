"""Learn to hold a heater's water at its target, on a rig that runs in another process.

    python examples/learn_on_a_rig.py [STEPS]

Kill it whenever you like: the next start goes on with every step.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import worldmodel

STEPS = int(sys.argv[1]) if sys.argv[1:] else 6000
observation_space = dict.fromkeys(["element", "water", "target"], worldmodel.Box(0, 200, ()))
action_space = {"power": worldmodel.Box(0, 100, ())}


def thermostat(reading):
    """The controller that the rig has today."""
    return {"power": np.clip(25 + 2 * (reading["target"] - reading["water"]), 0, 70)}


trainer = worldmodel.Trainer(
    "runs/rig",
    observation_space,
    action_space,
    steps=STEPS,
    fallback=thermostat,
    limits={"element": (None, 125)},
    max_change={"power": 20},
    background=True,
    progress=True,
)
command = [sys.executable, Path(__file__).with_name("rig.py")]
with trainer, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as rig:
    reading = json.loads(rig.stdout.readline())["reading"]
    while trainer.steps < STEPS:
        print(trainer.act(reading)["power"], file=rig.stdin, flush=True)
        answer = json.loads(rig.stdout.readline())
        reading = answer["reading"]
        trainer.observe(reading, -abs(reading["water"] - reading["target"]), action={"power": answer["applied"]})

print("The curve is in runs/rig/curve.png")
