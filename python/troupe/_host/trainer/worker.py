"""PyTorch's optimisers and passes that have parameters, for `graph/src/remote.rs` and `src/python/torch.rs`."""

from __future__ import annotations

import copy
import json
import math
import os
import random
import sys
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..channel import Channel, Cursor, Unusable, fault
from ..formulas import Program
from .modules import Module
from .tensors import TorchFormulas, fill, flatten

if TYPE_CHECKING:
    from .encoder import Encoder

IMPORT, MAKE, PASS, EXPORT = range(4)
Reply = tuple[dict[str, Any], list[bytes]]


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Weights:
    """One flat vector: an encoder's or another module's tensors, if it has one, and then troupe's own."""

    def __init__(self, shapes: list[list[int]], encoder: Encoder | Module | None, device: torch.device) -> None:
        self.encoder = encoder
        first = len(encoder.tensors()) if encoder else 0
        self.offsets = offsets = list(accumulate(map(math.prod, shapes), initial=0))
        self.own = {
            offset: torch.zeros(shape, device=device, requires_grad=True)
            for offset, shape in zip(offsets[first:], shapes[first:])
        }
        # By position. As in PyTorch, a tensor with no gradient is left as it is.
        self.gradients: dict[int, torch.Tensor] = {}
        self.moments: dict[str, list[torch.Tensor]] = {}

    def vector(self, name: str) -> list[torch.Tensor]:
        values = [*(self.encoder.tensors().values() if self.encoder else ()), *self.own.values()]
        if name == "gradient":
            return [self.gradients.get(position, torch.zeros_like(own)) for position, own in enumerate(values)]
        if name != "values" and name not in self.moments:
            self.moments[name] = [torch.zeros_like(own) for own in values]
        return self.moments.get(name, values)

    def encode(self, *inputs: torch.Tensor) -> torch.Tensor:
        """No gradient passes through an encoder that is not being trained, since it reads only observations."""
        assert self.encoder
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and (self.encoder.training or isinstance(self.encoder, Module))
        ):
            return self.encoder.checked(*inputs)

    def differentiate(self, loss: torch.Tensor) -> torch.Tensor:
        """Gives the gradient's norm."""
        trained = {position: own for position, own in enumerate(self.vector("values")) if own.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        self.gradients = {position: own.to_dense() for position, own in zip(trained, found) if own is not None}
        norm: torch.Tensor = torch.stack(torch._foreach_norm(list(self.gradients.values()))).norm()
        return norm

    @torch.no_grad()
    def adam(self, optimiser: int, part: range, step: list[float]) -> None:
        scale, beta1, beta2, rate, correction, epsilon, decay = step
        positions = [position for position in self.gradients if self.offsets[position] in part]
        if not positions:
            return
        vectors = map(self.vector, ("values", f"first {optimiser}", f"second {optimiser}"))
        values, first, second = ([vector[position] for position in positions] for vector in vectors)
        gradients = torch._foreach_mul([self.gradients[position] for position in positions], scale)
        if decay != 1:
            torch._foreach_mul_(values, decay)
        torch._foreach_lerp_(first, gradients, 1 - beta1)
        torch._foreach_mul_(second, beta2)
        torch._foreach_addcmul_(second, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(second)
        torch._foreach_add_(roots, epsilon / correction)
        torch._foreach_addcdiv_(values, first, roots, -rate / correction)

    @torch.no_grad()
    def muon(self, optimiser: int, part: range, step: list[float], rate_factor: float) -> None:
        """As `kernels/src/optimisers.rs` has it."""
        scale, beta, _, rate, _, _, decay = step
        for position in (position for position in self.gradients if self.offsets[position] in part):
            weight, momentum = (self.vector(name)[position] for name in ("values", f"first {optimiser}"))
            gradient = scale * self.gradients[position]
            nesterov = gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta).flatten(1)
            is_tall = nesterov.shape[0] > nesterov.shape[1]
            x = (nesterov.T if is_tall else nesterov) / nesterov.norm().clamp(min=1e-12)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            weight.mul_(decay).sub_((x.T if is_tall else x).reshape(weight.shape), alpha=rate * rate_factor)


class Engine:
    """One plan's parameters and passes. Each method is a request, and takes the bytes that came after it."""

    def __init__(self, encoder: Encoder | None, device: torch.device) -> None:
        self.encoder, self.device = encoder, device

    def plan(self, _: memoryview, shapes: list[Any], passes: list[dict[str, Any] | None], modules: list[Any]) -> Reply:
        made = {number: Module(**module).to(self.device) for number, module in modules}
        encoded = {node["set"] for own in passes if own for node in own["nodes"] if node["op"] == "encoder"}
        self.sets = []
        for number, own in enumerate(shapes):
            if number in made:
                self.sets.append(Weights(own, made[number], self.device))
                continue
            encoder = copy.deepcopy(self.encoder) if number > 0 and number in encoded else self.encoder
            self.sets.append(
                Weights(own, encoder.to(self.device) if encoder and number in encoded else None, self.device)
            )
        tensors = {(number, offset): own for number, each in enumerate(self.sets) for offset, own in each.own.items()}
        encoders: Any = {number: each.encode for number, each in enumerate(self.sets) if each.encoder}
        self.formulas = TorchFormulas(tensors, encoders, self.device)
        self.passes = {
            number: (Program(self.formulas, own["nodes"], own["outputs"]), own["trains"])
            for number, own in enumerate(passes)
            if own
        }
        return {}, []

    def run(self, data: memoryview, number: int, rows: int, length: int, seed: int) -> Reply:
        """Gives each output's rows, and last the gradient's norm. An encoder is in train mode only for its own loss."""
        program, trains = self.passes[number]
        given = []
        for node in program.given:
            array = np.frombuffer(data, "u1" if node["is_bytes"] else "f4", rows * node["width"]).reshape(rows, -1)
            given.append(torch.from_numpy(array).to(self.device))
            data = data[array.nbytes + -array.nbytes % 4 :]
        for position, weights in enumerate(self.sets):
            if weights.encoder and weights.encoder.training != (position == trains):
                weights.encoder.train(position == trains)
        if any(weights.encoder for weights in self.sets):
            seed_all(seed)
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
        self.formulas.length = length
        with torch.set_grad_enabled(trains is not None):
            outputs = program(given)
            for weights in self.sets:
                if weights.encoder:
                    weights.encoder.check_shapes()
            norm = torch.zeros(()) if trains is None else self.sets[trains].differentiate(outputs.pop().mean())
        whole = [output.detach().expand(rows, -1) for output in outputs]
        return {}, [output.cpu().numpy().tobytes() for output in [*whole, norm]]

    def descend(
        self, data: memoryview, number: int, optimiser: int, start: int, end: int, muon_factor: float | None
    ) -> Reply:
        is_taken, *step = np.frombuffer(data, "f4").tolist()
        if is_taken and muon_factor is not None:
            self.sets[number].muon(optimiser, range(start, end), step, muon_factor)
        elif is_taken:
            self.sets[number].adam(optimiser, range(start, end), step)
        return {}, []

    @torch.no_grad()
    def follow(self, _: memoryview, number: int, leader: int, share: float) -> Reply:
        """Buffers and frozen parameters are copied whole."""
        for own, theirs in zip(self.sets[number].vector("values"), self.sets[leader].vector("values")):
            own.copy_(own.lerp(theirs, share) if theirs.requires_grad else theirs)
        return {}, []

    def load(self, data: memoryview, number: int, vector: str) -> Reply:
        fill(self.sets[number].vector(vector), np.frombuffer(data, "f4"))
        return {}, []

    def fetch(self, _: memoryview, number: int, vector: str) -> Reply:
        return {}, [flatten(self.sets[number].vector(vector))]


class Trainer:
    """Takes the requests that are for no one engine."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        # By their observation spaces.
        self.encoders: dict[str, Encoder] = {}
        self.engines: dict[int, Engine] = {}

    def start(self, _: memoryview, is_gpu: bool, threads: int, tf32: bool, memory: float | None) -> Reply:
        # A saturated softmax is full of denormal numbers, which many CPUs are slow on.
        torch.set_flush_denormal(True)
        torch.set_num_threads(threads)
        if not is_gpu:
            return {}, []
        if not torch.cuda.is_available():
            build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built with no CUDA"
            raise Unusable(
                f"PyTorch cannot use the GPU: in {sys.executable}, it is {torch.__version__} and {build}\n"
                "  fix: install a PyTorch that suits the driver, or use --device cpu"
            )
        self.device = torch.device("cuda")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        torch.use_deterministic_algorithms(True, warn_only=True)
        if memory is not None:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory if memory <= 1 else memory / total))
        return {}, []

    def make(self, _: memoryview, request: dict[str, Any], seed: int | None) -> Reply:
        """The module that stays is made from a fixed seed, so that all have the same plain attributes."""
        os.chdir(request["directory"] or ".")
        from .. import scripts
        from .encoder import Encoder

        seed_all(0)
        torch.default_generator.manual_seed(0)
        script = scripts.enter(request["code"])
        initial = b""
        if seed is not None:
            seed_all(seed)
            initial = flatten(list(Encoder(request, script, seed).tensors().values()))
        seed_all(0)
        encoder = self.encoders[json.dumps(request["space"])] = Encoder(request, script, 0)
        return {"encoder": encoder.describe()}, [initial]

    def seat(self, _: memoryview, number: int, space: Any, gone: list[int]) -> Reply:
        """The first engine for a space has its module, and later ones copies."""
        self.engines = {key: own for key, own in self.engines.items() if key not in gone}
        encoder = self.encoders.get(json.dumps(space))
        is_taken = any(own.encoder is encoder for own in self.engines.values())
        self.engines[number] = Engine(copy.deepcopy(encoder) if is_taken else encoder, self.device)
        return {}, []

    def splice(self, data: memoryview, size: int, space: Any) -> Reply:
        from .splice import splice

        encoder = self.encoders[json.dumps(space)]
        fill(list(encoder.tensors().values()), np.frombuffer(data[size + -size % 4 :], "f4"))
        return {}, [splice(bytes(data[:size]), encoder)]


def serve(channel: Channel) -> None:
    cursor, trainer = Cursor(), Trainer()
    phases = {"start": (IMPORT, "PyTorch"), "make": (MAKE, "the encoder"), "splice": (EXPORT, "exporting the encoder")}
    while frame := channel.receive():
        end = frame.index(b"\n") + 1
        request = json.loads(frame[:end])
        method = request.pop("do")
        phase, during = phases.get(method, (PASS, "the encoder" if trainer.encoders else "PyTorch"))
        target = trainer.engines[request.pop("engine")] if "engine" in request else trainer
        cursor.enter(0, phase)
        try:
            # A copy that can be written to, since a module may work in place.
            reply = getattr(target, method)(memoryview(bytearray(frame))[end + -end % 4 :], **request)
        except (Exception, SystemExit) as error:
            failure = fault(error, during)
            reply = {"failure": failure | {"kind": "unusable"} if phase == MAKE else failure}, []
        try:
            channel.reply(*reply)
        except ConnectionError:
            return
