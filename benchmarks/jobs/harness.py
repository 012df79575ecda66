"""What the jobs share: their arguments, a clock on the optimizer, and their last line."""

import argparse
import json
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

_stamps = []


def start(steps, **choices):
    """Parses the command line. Each keyword adds an option, whose first choice is its default."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=steps, help="how long to train")
    parser.add_argument("--seed", type=int, default=0, help="for weights, order and dropout")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    register_optimizer_step_post_hook(lambda *_: _stamps.append(time.perf_counter()))
    return parser.parse_args()


def trainer_settings(args, folder):
    """Arguments for a Hugging Face trainer that runs on the CPU and saves nothing."""
    return {
        "output_dir": folder,
        "max_steps": args.steps,
        "seed": args.seed,
        "logging_steps": 10,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
    }


def finish(metric, score, period=1, **others):
    """`period` is the number of optimizer steps after which the loop's work repeats."""
    ends = [round(stamp - _stamps[0], 6) for stamp in _stamps]
    result = {"metric": metric, "score": float(score), **others}
    print("\n" + json.dumps(result | {"period": period, "step_ends": ends}))
