"""Run by the Python that has rejax: ALGORITHM OPTIONS SEEDS. It vmaps over seeds, as rejax's README does."""

import json
import sys

import jax
import rejax


def main() -> None:
    algorithm = rejax.get_algo(sys.argv[1]).create(**json.loads(sys.argv[2]), skip_initial_evaluation=True)
    states = jax.jit(jax.vmap(algorithm.init_state))(jax.random.split(jax.random.PRNGKey(0), int(sys.argv[3])))
    block = jax.jit(jax.vmap(lambda state: algorithm.train(train_state=state)), donate_argnums=0)
    while True:
        states, scores = jax.block_until_ready(block(states))
        print("time:", scores[1].mean(), flush=True)


if __name__ == "__main__":
    main()
