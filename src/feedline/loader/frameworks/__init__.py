"""What torch, JAX, TensorFlow and the trainers built on them need of a loader."""
