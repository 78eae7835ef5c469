"""The tuned CPU back end. Only its modules import Numba, and only on the first product."""
