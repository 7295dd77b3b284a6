"""Timing work in PyTorch: eager, captured as a CUDA graph, and compiled too."""

import time

import torch

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True


def compiled(function, device):
    """On a CPU, which only tests these scripts, it is traced as for a card, and no code is generated."""
    return torch.compile(function, dynamic=False, backend="inductor" if device.type == "cuda" else "aot_eager")


def captured(work, device):
    if device.type != "cuda":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def report(name, update, samples, device):
    """Prints the samples a second of `update`, which must end by waiting for the card."""
    update()
    began, updates = time.perf_counter(), 0
    while not updates or time.perf_counter() - began < (2 if device.type == "cuda" else 0):
        update()
        updates += 1
    print(name, samples * updates / (time.perf_counter() - began), flush=True)
