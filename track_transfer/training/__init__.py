"""The training loop, optimizers, augmentation and self-training."""
