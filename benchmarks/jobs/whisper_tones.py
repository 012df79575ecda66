"""Accelerate: Whisper-tiny learns to transcribe generated telephone key tones as digits.

Whisper pads every clip to 30 seconds, so on a CPU a step is long and a batch is one clip.
"""

import harness
import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import WhisperForConditionalGeneration, WhisperProcessor, get_scheduler

MODEL, RATE = "openai/whisper-tiny", 16_000
WORDS = "one two three four five six seven eight nine".split()
ROW_HERTZ, COLUMN_HERTZ = (697, 770, 852), (1209, 1336, 1477)


def clip(seed):
    random = np.random.default_rng(seed)
    keys, sounds = random.integers(9, size=random.integers(4, 12)), []
    for key in keys:
        phase = 2 * np.pi * np.arange(int(RATE * random.uniform(0.2, 0.4))) / RATE
        tone = np.sin(ROW_HERTZ[key // 3] * phase) + np.sin(COLUMN_HERTZ[key % 3] * phase)
        sounds += [0.2 * tone, np.zeros(RATE // 5)]
    audio = np.concatenate(sounds)
    return audio + random.normal(0, 0.005, len(audio)), " " + " ".join(WORDS[key] for key in keys)


def collate(seeds):
    audio, texts = zip(*map(clip, seeds), strict=True)
    features = processor.feature_extractor(list(audio), sampling_rate=RATE, return_tensors="pt")
    tokens = processor.tokenizer(list(texts), padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    # The model puts the first token back when it shifts the labels.
    return {"input_features": features.input_features, "labels": labels[:, 1:]}


args = harness.start(steps=20)
set_seed(args.seed)
accelerator = Accelerator(cpu=True)
processor = WhisperProcessor.from_pretrained(MODEL, language="english", task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(MODEL)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5)
scheduler = get_scheduler("linear", optimizer, num_warmup_steps=2, num_training_steps=args.steps)
train = DataLoader(range(4, 4 + args.steps), shuffle=True, collate_fn=collate)
test = DataLoader(range(4), collate_fn=collate)
model, optimizer, scheduler, train, test = accelerator.prepare(
    model, optimizer, scheduler, train, test
)

model.train()
for step, batch in enumerate(train, 1):
    loss = model(**batch, use_cache=False).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        accelerator.print(f"step {step}: loss {loss.item():.4f}")

model.eval()
with torch.no_grad():
    losses = [model(**batch, use_cache=False).loss.item() for batch in test]
harness.finish("held-out loss", np.mean(losses))
