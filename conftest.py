import gc
import os
from importlib.metadata import version

# The tests' time goes on compiling, and these flags cut it severalfold. JAX reads them once.
FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if version("jaxlib").startswith("0.10."):  # later versions abort on this flag
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)

import jax  # noqa: E402
import numpyro  # noqa: E402
import pytest  # noqa: E402

import numpyro_nac as nac  # noqa: E402

numpyro.enable_x64()
# Tracing spends a quarter of its time on pytest's deep call stack and on collecting garbage.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 100)


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_programs():
    """Thousands of them would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Let doctest find the examples of public names, in the modules that define them.

    Those names report their public paths, so doctest would take them for imports and skip them.
    """
    with pytest.MonkeyPatch.context() as patch:
        if type(collector).__name__ == "DoctestModule":
            for package in nac, nac.datasets, nac.plots:
                for member in filter(callable, map(vars(package).get, package.__all__)):
                    patch.setattr(member, "__module__", member._defined_in)
        return (yield)
