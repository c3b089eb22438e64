"""What takes the place of each of torchvision's transforms that `fl.image` lacks."""

_TENSOR = (
    "Use Normalize(mean, std), which divides by 255 itself, or Normalize(0, 1) for floats from 0 "
    'to 1. Then put ChannelsFirst(), and pass to="torch" to the Loader.'
)
_INSTEAD = {
    ("RandomHorizontalFlip",): "Use fl.image.RandomFlip(p).",
    ("ToTensor", "ToDtype", "ConvertImageDtype"): _TENSOR,
    ("ToImage", "PILToTensor", "ToPureTensor"): (
        'Use fl.image.ChannelsFirst(), and pass to="torch" to the Loader.'
    ),
    ("ToPILImage",): "Leave it out: a function among the ops is given a Pillow image.",
    ("Compose",): "Pass the ops one by one: decode_image(field, *ops).",
    ("Lambda",): "Pass the function itself among the ops. It is given a Pillow image.",
    ("Grayscale",): 'Pass mode="gray" to decode_image. For three channels, use RandomGrayscale(1).',
    ("RGB",): "Leave it out: decode_image gives RGB.",
    ("MixUp", "CutMix"): "Put .map(fl.image.mixup(classes)) after batch. It does both.",
    ("InterpolationMode",): 'Pass a string, such as interpolation="bicubic".',
}
_OTHERWISE = (
    "If it is a transform of torchvision's, pass that among the ops of decode_image, which gives "
    "it a Pillow image."
)


def advice_for(name: str) -> str:
    return next((advice for names, advice in _INSTEAD.items() if name in names), _OTHERWISE)
