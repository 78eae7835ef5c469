"""Pruning pretrained language models without retraining, and recovering them with LoRA."""
