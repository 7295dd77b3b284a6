"""Timing work in PyTorch, eager or captured as a CUDA graph."""

import time

import torch

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True


def captured(work, device):
    if device.type != "cuda":
        return work
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def per_second(update):
    update()
    began, updates = time.perf_counter(), 0
    while time.perf_counter() - began < 3:
        update()
        updates += 1
    return updates / (time.perf_counter() - began)
