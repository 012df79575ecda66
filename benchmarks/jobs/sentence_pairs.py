"""sentence-transformers: MiniLM learns to find a docstring by its function's name."""

import tempfile

import docstrings
import harness
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import set_seed


def pairs(rows):
    return Dataset.from_list(
        [{"anchor": row["name"].replace("_", " "), "positive": row["text"]} for row in rows]
    )


args = harness.start(steps=50)
set_seed(args.seed)
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
train, test = map(pairs, docstrings.load(128))
with tempfile.TemporaryDirectory() as folder:
    trainer = SentenceTransformerTrainer(
        model=model,
        args=SentenceTransformerTrainingArguments(
            per_device_train_batch_size=16,
            per_device_eval_batch_size=16,
            learning_rate=5e-5,
            warmup_steps=args.steps // 10,
            batch_sampler="no_duplicates",
            **harness.trainer_settings(args, folder),
        ),
        train_dataset=train,
        eval_dataset=test,
        loss=MultipleNegativesRankingLoss(model),
    )
    trainer.train()
    metrics = trainer.evaluate()
harness.finish("held-out loss", metrics["eval_loss"])
