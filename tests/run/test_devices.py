import jax
import pytest

from worldmodel.run import devices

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
