"""ImageNet, CIFAR-10 and MNIST, ready to train on, from whichever layout their files have."""

from feedline.presets.catalogue import cifar10, deit, get, imagenet, mnist, register
from feedline.presets.recipe import Preset, Recipe

__all__ = ["Preset", "Recipe", "cifar10", "deit", "get", "imagenet", "mnist", "register"]
