from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import agent_of, tiny

from worldmodel.runtime import devices

WIDTH = "xla_cpu_prefer_vector_width"


@pytest.mark.parametrize(
    ("avx512", "flags", "width"), [(True, "", 512), (False, "", None), (True, f"--{WIDTH}=128", None)]
)
def test_wide_vectors_are_asked_for_where_they_exist_and_the_user_has_not_chosen(monkeypatch, avx512, flags, width):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(devices, "_has_avx512", lambda: avx512)
    monkeypatch.setenv("XLA_FLAGS", flags)
    options = devices.compiler_options(cpu)
    assert options.get(WIDTH) == width
    one = jax.device_put(1.0, cpu)
    assert jax.jit(lambda x: x + 1).lower(one).compile(options)(one) == 2


@pytest.mark.parametrize(("width", "library"), [(200, "CONVOLUTION"), (512, "DOT")])
def test_products_go_to_ynnpack_at_widths_that_collide_in_the_cache(width, library):
    options = devices.compiler_options(jax.devices("cpu")[0], {"w": np.zeros((3, width))})
    assert options["xla_cpu_experimental_ynn_fusion_type"].endswith(library)


def test_kernels_are_ordered_for_memory_only_where_runs_fill_the_cores_and_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(devices, "usable_cores", lambda: 4)
    spare, full = (devices.compiler_options(jax.devices("cpu")[0], device_count=count) for count in (3, 4))
    assert full.keys() - spare.keys() == {"xla_cpu_scheduler_type"}
    x = np.float32(np.random.default_rng(0).normal(size=(64, 64)))
    program = jax.jit(jax.grad(lambda x: jax.nn.logsumexp(x @ x) + jax.nn.silu(x.T @ x).mean())).lower(x)
    np.testing.assert_array_equal(program.compile(spare)(x), program.compile(full)(x))


def test_the_accelerators_form_lowers_for_cuda(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from check_cuda import lower_for_cuda

    config = tiny("categorical", agent__model__num_classes=32, agent__planner={"kind": "mcts"}, precision="bfloat16")
    advance, _, _ = lower_for_cuda(config)
    assert "lhs_precision_type = bf16" in advance and "expm1" in advance.replace("exponential_minus_one", "expm1")


def test_bfloat16_keeps_float32_weights_and_warns_on_a_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.warns(UserWarning, match="gains nothing on a CPU"):
        _, state = agent_of(tiny(precision="bfloat16"))
    assert {x.dtype.name for x in jax.tree.leaves(state.params)} == {"float32"}


def test_an_untried_jax_gets_no_options_that_it_might_refuse(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 9))
    assert devices.compiler_options(jax.devices("cpu")[0])
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    assert not devices.compiler_options(jax.devices("cpu")[0])
