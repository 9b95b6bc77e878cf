"""The step, the trainer, the loop, callbacks, checkpoints and batching."""
