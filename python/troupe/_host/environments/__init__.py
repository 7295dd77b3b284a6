"""The worker that makes and steps environments for an actor."""
