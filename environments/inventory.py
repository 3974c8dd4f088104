"""A shop's stock, in raw units: hundreds of items and of dollars, with a weekly cycle of random demand."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from environments.contract import Box, Discrete, Step

LOT, CAPACITY = 50.0, 1000.0
PRICE, COST, HOLDING, SHORTAGE = 5.0, 2.0, 0.5, 2.0  # dollars for each item sold, ordered, left over and missed
MEAN_DEMAND = 80 + 40 * np.sin(2 * np.pi * np.arange(7) / 7)  # by weekday
DEMAND_STD = 15.0


class Shop(NamedTuple):
    stock: Array
    on_order: Array  # it arrives before the next day's customers
    weekday: Array


class Inventory:
    """Each day, order 0 to 4 lots. It shows the stock, the order under way, the expected demand and the weekday."""

    time_limit = 50
    action_space = Discrete(5)
    observation_space = Box(0, CAPACITY, (10,))
    observation_keys: ClassVar = {
        "stock": slice(0, 1),
        "on_order": slice(1, 2),
        "demand": slice(2, 3),
        "weekday": slice(3, 10),
    }
    one_hot_places = (slice(3, 10),)

    def reset(self, key: Array) -> tuple[Shop, Array]:
        shop = Shop(jax.random.uniform(key, minval=100, maxval=400), jnp.float32(0), jnp.int32(0))
        return shop, _observation(shop)

    def step(self, key: Array, state: Shop, action: Array) -> Step:
        demand = jnp.maximum(jnp.asarray(MEAN_DEMAND)[state.weekday] + DEMAND_STD * jax.random.normal(key), 0)
        available = jnp.minimum(state.stock + state.on_order, CAPACITY)
        sold = jnp.minimum(available, demand)
        shop = Shop(available - sold, LOT * action, (state.weekday + 1) % 7)
        profit = PRICE * sold - COST * shop.on_order - HOLDING * shop.stock - SHORTAGE * (demand - sold)
        return Step(shop, _observation(shop), profit, jnp.asarray(False))


def _observation(shop: Shop) -> Array:
    amounts = jnp.stack([shop.stock, shop.on_order, jnp.asarray(MEAN_DEMAND)[shop.weekday]])
    return jnp.concatenate([amounts, jax.nn.one_hot(shop.weekday, 7)])
