"""The worker that runs PyTorch."""
