import jax
import jax.numpy as jnp
import numpy as np
import pytest

from environments import inventory
from environments.inventory import Inventory, Shop


@pytest.mark.parametrize(
    ("stock", "on_order", "left", "profit"),
    [(100, 50, 70, 400 - 200 - 35), (10, 50, 0, 300 - 200 - 40), (1000, 200, 920, 400 - 200 - 460)],
)
def test_a_day_on_which_80_are_wanted_and_100_ordered(stock, on_order, left, profit, monkeypatch):
    monkeypatch.setattr(inventory, "DEMAND_STD", 0)
    step = Inventory().step(jax.random.key(0), Shop(*jnp.array([stock, on_order], float), 0), jnp.int32(2))
    assert step.reward == profit
    np.testing.assert_allclose(step.obs, [left, 100, 80 + 40 * np.sin(2 * np.pi / 7), *np.eye(7)[1]], rtol=1e-6)
