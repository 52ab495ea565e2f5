"""Type aliases that name the axes of an array. Each is a plain ``Array`` to Python and to mypy.

- ``terms`` runs over a polynomial's or a series' coefficients, from the constant up.
- ``nodes`` runs over the nodes that are computed together, and ``leaves`` over columns.
- ``rows`` runs over one block of the data's rows.
- ``wires`` runs over the values in an arithmetic circuit; see ``circuit``.
- ``*batch`` stands for any axes, which broadcast. In the likelihood they are ``nodes rows``.
"""

from typing import Annotated

from jax import Array

Batched = Annotated[Array, "*batch"]
Coefficients = Annotated[Array, "terms *batch"]

# Within a block the rows come last, so that every operation is vectorised over them.
Polynomials = Annotated[Array, "terms nodes rows"]
NodeValues = Annotated[Array, "nodes rows"]
RootValues = Annotated[Array, "1 rows"]
LeafValues = Annotated[Array, "leaves rows"]
WireValues = Annotated[Array, "wires rows"]
RowValues = Annotated[Array, "rows"]

# Outside the blocks, cells are laid out as the data are.
CellValues = Annotated[Array, "*batch columns"]
