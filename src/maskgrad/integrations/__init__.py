"""Support for training frameworks. Each module here imports its framework, and no other does."""
