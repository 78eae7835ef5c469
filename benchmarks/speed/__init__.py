"""Pruned, packed models and the sparse layers, against the fastest dense code in torch."""
