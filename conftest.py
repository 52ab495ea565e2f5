import numpyro

numpyro.enable_x64()
