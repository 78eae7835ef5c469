"""`mg.compress` on pretrained models: quality, measured speed-up and minutes."""
