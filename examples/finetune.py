"""Fine-tune a pretrained encoder to route support tickets, in eager PyTorch and with Weft.

Each batch is padded to its longest text, so the step is compiled for lengths that vary.
"""

import argparse
import copy
import random
import statistics
import time

import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torchweft

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 8
WARM_UP_STEPS = 10

# The last two complaints of each team are held out: training never sees their wording.
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong amount.",
        "I am still waiting for the refund on the {}.",
        "My discount was not taken off the price of the {}.",
        "There is an extra fee on the receipt for the {}.",
        "My card payment for the {} went through at a higher price.",
        "You billed me too much for the {}.",
        "I want my money back for the tax you added to the {}.",
    ],
    "delivery": [
        "The {} has still not arrived.",
        "The courier left my {} at the wrong house.",
        "Tracking for the {} has not moved in a week.",
        "The parcel with my {} is stuck at the depot.",
        "Nobody came to deliver the {} on the agreed day.",
        "My {} was shipped to another city.",
        "The package with the {} seems to be lost in the post.",
        "The driver never turned up with my {}.",
    ],
    "repairs": [
        "The {} will not turn on.",
        "My {} makes a loud grinding noise.",
        "The {} overheats after a few minutes.",
        "A button on the {} is broken.",
        "The {} stopped working yesterday.",
        "There is a crack in the casing of my {}.",
        "Smoke comes out of the {} when I plug it in.",
        "The {} is faulty and keeps shutting down.",
    ],
    "accounts": [
        "I cannot log in to register my {}.",
        "I forgot the password that I used to order the {}.",
        "My profile was locked after I reviewed the {}.",
        "Please change the email address linked to my {}.",
        "The sign-in code for the {} app is rejected.",
        "Someone else has got into the account for my {}.",
        "The site no longer accepts the username for my {}.",
        "I need to reset my login details for the {}.",
    ],
}
PRODUCTS = ["kettle", "laptop", "printer", "camera", "blender", "monitor", "heater", "speaker"]
OPENINGS = ["Hello.", "Good morning.", "Dear support,", "I am writing for the second time."]
# Each of these mentions some team's topic, so spotting a keyword is not enough.
ASIDES = ["The price was fair.", "Shipping was quick last time.", "I like your new website."]
CLOSINGS = ["Please help.", "Thank you.", "What should I do?", "I hope to hear from you soon."]


def make_batches(tokenizer, count, held_out):
    draw = random.Random(held_out)
    batches = []
    for _ in range(count):
        labels = [position % len(COMPLAINTS) for position in range(BATCH_SIZE)]
        texts = []
        for label in labels:
            templates = list(COMPLAINTS.values())[label]
            template = draw.choice(templates[-2:] if held_out else templates[:-2])
            body = draw.sample([template.format(draw.choice(PRODUCTS)), draw.choice(ASIDES)], 2)
            texts.append(" ".join([draw.choice(OPENINGS), *body, draw.choice(CLOSINGS)]))
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        batches.append({**tokens, "labels": torch.tensor(labels)})
    return batches


@torch.no_grad()
def accuracy(model, batches):
    model.eval()
    hits = [model(**batch).logits.argmax(-1) == batch["labels"] for batch in batches]
    return torch.cat(hits).float().mean().item()


def fine_tune(model, batches, backend):
    """Train the model in place. Returns each step's loss and duration."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, total_iters=len(batches))

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if backend == "weft":
        step = torchweft.compile_step(step, model, optimizer)

    torch.manual_seed(0)
    losses, seconds = [], []
    progress = tqdm(batches, desc=backend, unit="step")
    for batch in progress:
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
        schedule.step()
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pretrained = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(COMPLAINTS)
    )
    training = make_batches(tokenizer, arguments.steps, held_out=False)
    held_out = make_batches(tokenizer, 20, held_out=True)
    print(f"Held-out accuracy before training: {accuracy(pretrained, held_out):.1%}")

    rows = [f"{'':10}{'final loss':>12}{'held-out accuracy':>20}{'start':>10}{'median step':>14}"]
    for backend in ("eager", "weft"):
        model = copy.deepcopy(pretrained)
        losses, seconds = fine_tune(model, training, backend)
        start, step = sum(seconds[:WARM_UP_STEPS]), statistics.median(seconds[WARM_UP_STEPS:])
        rows.append(
            f"{backend:10}{statistics.mean(losses[-10:]):12.3f}{accuracy(model, held_out):20.1%}"
            f"{start:8.1f} s{step * 1000:11.0f} ms"
        )
    print("", *rows, "", sep="\n")
    print(f"Loss: mean of the last 10 steps. Start: the first {WARM_UP_STEPS}, with compilation.")


if __name__ == "__main__":
    main()
