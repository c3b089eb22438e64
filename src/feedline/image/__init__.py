"""The ops that `Dataset.decode_image` applies. Importing them loads no decoder."""

from feedline.image.ops import CenterCrop, Pad, RandomCrop, RandomFlip, RandomResizedCrop, Resize

__all__ = ["CenterCrop", "Pad", "RandomCrop", "RandomFlip", "RandomResizedCrop", "Resize"]
