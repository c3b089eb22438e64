"""`DataLoader`: torch's, run by Feedline's workers. Only this package imports torch at once."""

from feedline.loader.frameworks.target import imported

imported("torch", "fl.DataLoader")
