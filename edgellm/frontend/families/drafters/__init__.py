"""The checkpoints that `draft` can name: a smaller language model, or an EAGLE-3 head."""
