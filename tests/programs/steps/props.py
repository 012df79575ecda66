"""What the source of a random step imports."""

import threading

import torch


class Skip(Exception):
    """A step raises it on purpose."""


class Scale(torch.autograd.Function):
    """Its backward is not its derivative, and both directions have a side effect."""

    @staticmethod
    def forward(ctx, tensor, say):
        say("Scale.forward")
        ctx.save_for_backward(tensor)
        ctx.say = say
        return tensor * 0.5

    @staticmethod
    def backward(ctx, gradient):
        ctx.say("Scale.backward")
        return gradient * ctx.saved_tensors[0].cos(), None


def in_thread(function):
    """What `function` returns or raises on a thread of its own."""
    outcome = {}

    def run():
        try:
            outcome["result"] = function()
        except Exception as error:
            outcome["error"] = error

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if "error" in outcome:
        raise outcome["error"]
    return outcome["result"]


def batch(rows, call):
    """A negative call has a label that is out of range."""
    generator = torch.Generator().manual_seed(call + 1)
    labels = torch.randint(4, (rows,), generator=generator)
    if call < 0:
        labels[-1] = 9
    return torch.randn(rows, 4, generator=generator), labels
