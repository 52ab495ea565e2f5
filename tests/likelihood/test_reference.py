"""Values and gradients against the certified ones in tests/reference."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pytest
from large_groups import formula

import numpyro_nac as nac

FILES = ["classical", "survival", "two_sided", "families", "custom", "wide"]
FILES += ["custom_groups", "mixed_groups"]
# For the value and for the gradient.
TOLERANCES = {"custom": (1e-7, 1e-5), "two_sided": (1e-5, 1e-3), "others": (1e-9, 1e-6)}
TOLERANCES |= dict.fromkeys(["custom_groups", "mixed_groups"], (1e-6, 1e-4))
QUICK = {"classical: Frank pair extreme", "survival: Gumbel Weibull survival=True"}
# conftest.py turns XLA's optimiser off. These tests turn it on again, as users have it.
AS_USERS_COMPILE = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
if jax.__version__.startswith("0.10."):
    AS_USERS_COMPILE["xla_cpu_use_fusion_emitters"] = True


def structures():
    """The cases that can share one compiled function."""
    for file in FILES:
        groups = {}
        for line in (
            (Path(__file__).parents[1] / "reference" / f"{file}.jsonl").read_text().splitlines()
        ):
            case = json.loads(line)
            key = [case["tree"], [g["family"] for g in case["generators"]], case.get("survival")]
            if file == "two_sided":
                key.append([row["status"] for row in case["rows"]])
            groups.setdefault(repr(key), []).append(case)
        for cases in groups.values():
            name = f"{file}: {cases[0]['name']}"
            marks = [pytest.mark.quick] if name in QUICK else []
            marks += [pytest.mark.slow] * (file not in ("classical", "survival", "families"))
            yield pytest.param(file, cases, id=name, marks=marks)


def family(file, name):
    return formula(name) if file.startswith("custom") else getattr(nac, name)


def build_generator(file, nodes, parameters):
    if len({node["family"] for node in nodes}) == 1:
        return family(file, nodes[0]["family"])(*parameters.reshape(len(nodes), -1).T)
    remaining = iter(parameters)
    return [family(file, n["family"])(*(next(remaining) for _ in n["params"])) for n in nodes]


def as_arrays(case, length):
    """The case's inputs, with its rows repeated to this length at a weight of 0."""
    rows = [case["rows"][i % len(case["rows"])] for i in range(length)]
    masks = oracle.masks([row["status"] for row in rows])
    inputs = {
        "parameters": np.concatenate([node["params"] for node in case["generators"]]),
        "value": np.where(masks.get("missing", False), np.nan, [row["value"] for row in rows]),
        "weibull": {name: np.array(v) for name, v in case.get("weibull", {}).items()},
        "bounds": {"upper": np.array([row["upper"] for row in rows])} if "upper" in rows[0] else {},
    }
    return inputs, masks, np.arange(length) < len(case["rows"])


@pytest.mark.slow
@pytest.mark.parametrize(("file", "cases"), list(structures()))
def test_certified_values_and_gradients(file, cases):
    first, length = cases[0], max(len(case["rows"]) for case in cases)
    value_tolerance, gradient_tolerance = TOLERANCES.get(file, TOLERANCES["others"])
    # Two-sided masks set the number of corners, so they are not traced.
    fixed_masks = as_arrays(first, length)[1] if file == "two_sided" else {}
    # These gradients take long to compile, so only some of them are checked.
    wants_gradient = {
        "two_sided": first.get("survival") and first["name"].startswith(("Clayton", "Frank")),
        "custom": first["name"] in ("Clayton cohort moderate", "Gumbel ragged moderate"),
        "custom_groups": first["name"] == "Frank 30",
    }.get(file, True)

    def total(inputs, masks, weights):
        rows = nac.NestedArchimedean(
            nac.Tree(first["tree"]),
            build_generator(file, first["generators"], inputs["parameters"]),
            dist.Weibull(**inputs["weibull"]) if inputs["weibull"] else None,
            survival=first.get("survival", False),
            **(fixed_masks or masks),
            **inputs["bounds"],
        ).log_prob(inputs["value"])
        return jnp.sum(rows * weights), rows

    function = jax.grad(total, has_aux=True) if wants_gradient else total
    run = jax.jit(function, compiler_options=AS_USERS_COMPILE)
    for case in cases:
        gradient, rows = jax.tree.map(np.asarray, run(*as_arrays(case, length)))
        truth = np.array(case["log_prob"])
        error = np.abs(rows[: len(truth)] - truth) / np.maximum(1, np.abs(truth))
        assert error.max() <= value_tolerance, case["name"]
        assert all(np.isfinite(part).all() for part in jax.tree.leaves(gradient)), case["name"]
        if wants_gradient and "gradient" in case:
            scale = np.maximum(1, case["gradient_scale"])
            error = np.abs(gradient["parameters"] - case["gradient"]) / scale
            assert error.max() <= gradient_tolerance, case["name"]
