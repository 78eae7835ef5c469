"""The sparse layers against dense layers and stock sparse operations."""
