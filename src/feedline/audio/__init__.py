"""The ops that `Dataset.decode_audio` applies. Importing them loads no decoder."""

from feedline.audio.ops import LogMel, RandomCrop, RandomSpeed, SpecAugment

__all__ = ["LogMel", "RandomCrop", "RandomSpeed", "SpecAugment"]
