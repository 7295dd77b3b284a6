"""Putting an encoder into the ONNX model that the program has printed around it."""

from __future__ import annotations

import logging
import sys
import warnings

import torch

from ..channel import Unusable, install
from .encoder import TRIED, Encoder


def splice(printed: bytes, encoder: Encoder) -> bytes:
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError as error:
        fix = install("onnxscript")
        raise Unusable(f"{sys.executable} cannot export a PyTorch module ({error})\n  fix: {fix}") from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # PyTorch 2.6 cannot keep a size open that has no bound.
    inputs, batch = tuple(encoder.example(TRIED)), torch.export.Dim("batch", max=2**30)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        shapes = (tuple({0: batch} for _ in inputs),)
        program = torch.onnx.export(encoder, inputs, dynamo=True, dynamic_shapes=shapes, verbose=False)
    assert program is not None
    inner, model = onnx.compose.add_prefix(program.model_proto, "encoder/"), onnx.load_from_string(printed)
    if any(port.type.tensor_type.shape.dim[0].HasField("dim_value") for port in inner.graph.input):
        raise Unusable(
            f"the encoder {encoder.name} can be exported only for one size of batch\n"
            "  fix: use x.shape[0] in place of len(x), and no Python loop over the batch"
        )
    nodes = list(model.graph.node)
    place = [node.op_type for node in nodes].index("Encoder")
    sources = [*nodes[place].input, inner.graph.output[0].name]
    targets = [*(port.name for port in inner.graph.input), *nodes[place].output]
    *before, after = (onnx.helper.make_node("Identity", [source], [target]) for source, target in zip(sources, targets))
    nodes[place : place + 1] = [*before, *inner.graph.node, after]
    graph, initializers = model.graph, [*model.graph.initializer, *inner.graph.initializer]
    whole = onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers)
    # The printed nodes mean the same in every later set of operators.
    spliced = onnx.helper.make_model(
        whole, opset_imports=inner.opset_import, functions=inner.functions, ir_version=inner.ir_version
    )
    spliced.producer_name = model.producer_name
    spliced.metadata_props.extend(model.metadata_props)
    encoded: bytes = spliced.SerializeToString()
    return encoded
