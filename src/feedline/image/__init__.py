"""The ops that `Dataset.decode_image` applies, and `mixup`. Importing them loads no decoder."""

from typing import TYPE_CHECKING

from feedline.image.affine import RandomAffine, RandomRotation
from feedline.image.colour import ColorJitter, GaussianBlur, RandomGrayscale, RandomSolarize
from feedline.image.compose import RandomApply, RandomChoice
from feedline.image.last import ChannelsFirst, Normalize, RandomErasing
from feedline.image.mixing import mixup
from feedline.image.ops import CenterCrop, Pad, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from feedline.image.policies import RandAugment, TrivialAugmentWide
from feedline.image.torch_names import advice_for as _advice_for

if not TYPE_CHECKING:  # Type checkers would take any name for granted.

    def __getattr__(name: str) -> object:
        raise AttributeError(f"fl.image has no {name!r}. {_advice_for(name)}")


__all__ = [
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "GaussianBlur",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "Resize",
    "TrivialAugmentWide",
    "mixup",
]
