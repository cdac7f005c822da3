"""Pretrained image backbones, read from Hugging Face checkpoints."""
