"""Turn the user's values and censoring masks into a statement of what is known about each cell.

- ``masks`` reads the censoring arguments of ``NestedArchimedean``, and gives each cell two bounds.
- ``values`` checks the data against those masks and against the margins' support.
- ``point_masses`` rewrites counts, categories and cured times as ranges.
- ``boxes`` holds the same bounds on the generator's scale t, where the likelihood uses them.
"""
