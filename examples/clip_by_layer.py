"""Clips each layer's gradient inside the compiled backward, by editing the joint graph.

python examples/clip_by_layer.py
"""

from collections import defaultdict

import torch
from torch import nn

import torchweft
from torchweft.descriptors import Gradient, Parameter

aten = torch.ops.aten


def clip_by_layer(joint: torchweft.Joint, limit: float) -> None:
    """Does to each layer's parameters what `clip_grad_norm_(layer.parameters(), limit)` does."""
    layers = defaultdict(list)
    for place, descriptor in enumerate(joint.outputs):
        match descriptor:
            case Gradient(Parameter(name)):
                layers[name.rpartition(".")[0]].append(place)

    graph = joint.graph.graph
    results = list(graph.output_node().args[0])

    def call(op, *args):
        return graph.call_function(op, args)

    with graph.inserting_before(graph.output_node()):
        for places in layers.values():
            norms = [call(aten.linalg_vector_norm.default, results[place]) for place in places]
            norm = call(aten.linalg_vector_norm.default, call(aten.stack.default, norms))
            inverse = call(aten.reciprocal.default, call(aten.add.Tensor, norm, 1e-6))
            scale = call(aten.clamp_max.default, call(aten.mul.Tensor, inverse, limit), 1.0)
            for place in places:
                results[place] = call(aten.mul.Tensor, results[place], scale)
    graph.output_node().args = (tuple(results),)


def main(steps: int = 200, limit: float = 0.5) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    x = torch.randn(64, 8)
    y = 3 * x[:, :1] - x[:, 1:2].square()

    joint = torchweft.export_joint(model, (x,))
    clip_by_layer(joint, limit)
    compiled = torchweft.compile_joint(joint)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(compiled(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0:
            norms = [
                nn.utils.get_total_norm([p.grad for p in layer.parameters()])
                for layer in model[::2]
            ]
            print(f"step {step:3}  loss {loss:7.3f}  norms {norms[0]:.3f} {norms[1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
