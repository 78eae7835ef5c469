"""The base of every feature, in three parts with a door each. Later ones import earlier ones.

- `selection`: from names, indices and masks to the elements of parameters.
- `masks`: freezing and pruning, kept through steps, copies and loads.
- `computed`: weights that are computed from stored ones, for gates, `masked` and `pack`.
"""
