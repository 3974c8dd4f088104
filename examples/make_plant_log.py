"""Writes plant.csv, the log of a heated vessel, and next-week.csv, a plan for its valve."""

import numpy as np
import pandas as pd

random, rows = np.random.default_rng(0), []
for batch in range(30):
    temp, pressure, valve = random.uniform(300, 400), random.uniform(900, 1100), 50.0
    for feed in np.repeat(random.uniform(290, 310, 5), 20):
        valve = np.clip(valve + 0.3 * (random.uniform(0, 100) - valve) + random.normal(0, 8), 0, 100)
        rows.append({"batch": batch, "temp": temp, "pressure": pressure, "valve": valve, "feed": feed})
        temp += 0.1 * (feed + valve - temp) + random.normal()
        pressure += 0.2 * (3 * temp - pressure) + random.normal(0, 3)
log = pd.DataFrame(rows).round(2)
log.to_csv("plant.csv", index=False)
plan = pd.DataFrame({"batch": 29, "valve": [80] * 20, "feed": 295})
pd.concat([log.tail(20), plan]).to_csv("next-week.csv", index=False)
