"""Network architectures and the trainers that declare them."""
