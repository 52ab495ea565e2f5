import os

# The tests' time goes on compiling, and this halves it. JAX reads it once, so it comes first.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import numpyro

numpyro.enable_x64()
