"""The presets by name: Feedline's own, and those that users add."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable

from feedline.core.errors import UsageError
from feedline.image import RandAugment, RandomErasing, mixup
from feedline.image.ops import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from feedline.presets.origin import Download, Origin
from feedline.presets.recipe import Preset, Recipe
from feedline.presets.stages import Exactly
from feedline.presets.synsets import SYNSETS
from feedline.storage.listing.splits import TEST, TRAIN, VALIDATION

imagenet = Recipe(
    "imagenet",
    (224, 224, 3),
    1000,
    train_ops=(RandomResizedCrop(224), RandomFlip()),
    eval_ops=(Resize(256), CenterCrop(224)),
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    splits={TRAIN: 1_281_167, VALIDATION: 50_000, TEST: 50_000},
    _origin=Origin(
        r"(?:imagenet|ilsvrc)(?:[-_]?(?:1k|2012))?",
        whole_layouts=(),
        classes=SYNSETS,
        first_classic_label=1,
        test_is_validation=True,
    ),
)

deit = dataclasses.replace(
    imagenet,
    name="deit",
    train_ops=(
        RandomResizedCrop(224, interpolation="bicubic"),
        RandomFlip(),
        RandAugment("rand-m9-mstd0.5-inc1", interpolation="bicubic", fill=(124, 116, 104)),
        RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), "random"),
    ),
    eval_ops=(Resize(256, "bicubic"), CenterCrop(224)),
    mix=mixup(1000, smoothing=0.1),
)

cifar10 = Recipe(
    "cifar10",
    (32, 32, 3),
    10,
    train_ops=(Exactly((32, 32)), RandomCrop(32, padding=4), RandomFlip()),
    per_image=True,
    splits={TRAIN: 50_000, TEST: 10_000},
    _origin=Origin(
        r"cifar(?:[-_]?10)?",
        whole_layouts=("cifar", "archive", "npz"),
        classes=(
            *("airplane", "automobile", "bird", "cat", "deer"),
            *("dog", "frog", "horse", "ship", "truck"),
        ),
        mirrors=("https://www.cs.toronto.edu/~kriz/",),
        downloads=(
            Download(
                "cifar-10-binary.tar.gz",
                (TRAIN, TEST),
                170_052_171,
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
        ),
    ),
)

mnist = Recipe(
    "mnist",
    (28, 28, 1),
    10,
    splits={TRAIN: 60_000, TEST: 10_000},
    _origin=Origin(
        "mnist",
        classes=tuple("0123456789"),
        mirrors=(
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        downloads=(
            Download(
                "train-images-idx3-ubyte.gz",
                (TRAIN,),
                9_912_422,
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            ),
            Download(
                "train-labels-idx1-ubyte.gz",
                (TRAIN,),
                28_881,
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            ),
            Download(
                "t10k-images-idx3-ubyte.gz",
                (TEST,),
                1_648_877,
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            ),
            Download(
                "t10k-labels-idx1-ubyte.gz",
                (TEST,),
                4_542,
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
            ),
        ),
    ),
)


def _describe(recipe: Recipe, text: str) -> None:
    """Give an instance a docstring of its own, so that `help` shows how to call it."""
    vars(recipe)["__doc__"] = f"{inspect.cleandoc(text)}\n\n{inspect.getdoc(Recipe.__call__)}"


_describe(
    imagenet,
    """The `Recipe` for ImageNet at 224 by 224, with the splits `train` and `validation`.

    Training takes a random resized crop and a flip. Evaluation resizes to 256 and takes the middle.
    Images are normalised by ImageNet's mean and standard deviation.
    """,
)
_describe(
    deit,
    """The `Recipe` for ImageNet with DeiT's augmentation, from the same files as `imagenet`.

    Training takes a bicubic crop, a flip, RandAugment, random erasing, and Mixup or CutMix with
    label smoothing. Its `label` is therefore float32 of shape (batch, 1000).
    """,
)
_describe(
    cifar10,
    """The `Recipe` for CIFAR-10, with the splits `train` and `test`.

    Training pads by 4 pixels, and takes a random crop and a flip. Each image is standardised by its
    own mean and deviation.
    """,
)
_describe(
    mnist,
    """The `Recipe` for MNIST, with the splits `train` and `test`.

    Images are not augmented, and their levels are divided by 255.
    """,
)

_known: dict[str, Callable[..., Preset]] = {
    each.name: each for each in (imagenet, deit, cifar10, mnist)
}
_BUILT_IN = frozenset(_known)


def register(name: str, preset: Callable[..., Preset]) -> None:
    """Give a recipe a name by which `get` finds it in this process.

    Args:
        name: The name, which may not contain a colon or be that of a built-in recipe.
        preset: A `Recipe`, or a function that is called like one.
    """
    if not (isinstance(name, str) and name and ":" not in name and callable(preset)):
        raise UsageError(
            f"register got {name!r} and {preset!r:.60}. Pass a name with no colon, then a Recipe "
            "or a function."
        )
    if _key(name) in _BUILT_IN:
        raise UsageError(f"The name {name!r} is taken by one of Feedline's. Choose another.")
    _known[_key(name)] = preset


def get(name: str) -> Callable[..., Preset]:
    """Look up a recipe, and return it.

    Args:
        name: A built-in or registered name, such as `"cifar10"`, or the place where a recipe is
            defined, such as `"package.module:flowers"`.
    """
    if isinstance(name, str) and ":" in name:
        try:
            found: Callable[..., Preset] = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(
                f"The preset {name!r} cannot be imported: {error}. Name a module that Python can "
                "find, a colon, and a Recipe in it."
            ) from error
        if not callable(found):
            raise UsageError(f"{name!r} is {found!r:.60}. Name a Recipe or a function.")
        return found
    if not (isinstance(name, str) and _key(name) in _known):
        raise UsageError(
            f"There is no preset {name!r}, only {', '.join(sorted(_known))}. Add your own with "
            "fl.presets.register, or name it as in 'package.module:flowers'."
        )
    return _known[_key(name)]


def _key(name: str) -> str:
    return name.lower().replace("-", "")  # So that CIFAR-10 is found.
