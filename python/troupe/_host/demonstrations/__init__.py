"""The worker that reads and checks demonstrations."""
