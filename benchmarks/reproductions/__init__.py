"""Published pruning experiments on Fashion-MNIST."""
