"""Train a small DINO without labels, on ten views of each photograph from one decode.

python examples/dino.py /data/photographs
"""

import argparse
import copy

import torch
import torchvision

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()


def view(size, scale, blur, solarize=0.0):
    return [
        fl.image.RandomResizedCrop(size, scale, interpolation="bicubic"),
        fl.image.RandomFlip(),
        fl.image.RandomApply([fl.image.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        fl.image.RandomGrayscale(0.2),
        fl.image.RandomApply([fl.image.GaussianBlur(9)], p=blur),
        fl.image.RandomSolarize(128, p=solarize),
        fl.image.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        fl.image.ChannelsFirst(),
    ]


large, small = args.image_size, args.image_size * 3 // 7
views = {
    "global": [view(large, (0.4, 1), blur=1), view(large, (0.4, 1), blur=0.1, solarize=0.2)],
    "local": [view(small, (0.05, 0.4), blur=0.5)] * 8,
}
photos = fl.image_folder(args.folder).shuffle().repeat()
data = photos.decode_image("image", views=views).batch(args.batch_size)


def scores(model, images):
    """From (batch, views, 3, height, width) to (views, batch, prototypes)."""
    return model(images.flatten(0, 1)).unflatten(0, images.shape[:2]).transpose(0, 1)


device = "cuda" if torch.cuda.is_available() else "cpu"
student = torchvision.models.resnet18(num_classes=1024).to(device)
teacher = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.AdamW(student.parameters(), 5e-4 * args.batch_size / 256)
centre = torch.zeros(1024, device=device)

with fl.Loader(data, to="torch", device=device) as loader:
    for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
        taught = scores(teacher, batch["global"])
        targets = ((taught - centre) / 0.04).softmax(-1)
        guesses = torch.cat([scores(student, batch[name]) for name in views]) / 0.1
        # Each view learns what the teacher makes of the large views other than itself.
        losses = [
            torch.nn.functional.cross_entropy(guess, target)
            for i, target in enumerate(targets)
            for j, guess in enumerate(guesses)
            if i != j
        ]
        loss = torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        centre.lerp_(taught.mean((0, 1)), 0.1)
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.004)
        if step % 100 == 0 or step == args.steps:
            print(f"Step {step}: loss {loss.item():.3f}", flush=True)
