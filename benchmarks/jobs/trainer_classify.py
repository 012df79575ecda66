"""Hugging Face Trainer: MiniLM learns the topic of a docstring, from padded batches."""

import tempfile

import docstrings
import harness
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

args = harness.start(steps=60)
set_seed(args.seed)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(docstrings.TOPICS))


def tokenize(batch):
    return tokenizer(batch["text"], truncation=True, max_length=128)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


train, test = (Dataset.from_list(x).map(tokenize, batched=True) for x in docstrings.load(128))
with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        model=model,
        args=TrainingArguments(
            per_device_train_batch_size=16,
            learning_rate=1e-4,
            weight_decay=0.01,
            **harness.trainer_settings(args, folder),
        ),
        train_dataset=train,
        eval_dataset=test,
        processing_class=tokenizer,
        data_collator=DataCollatorWithPadding(tokenizer),
        compute_metrics=accuracy,
    )
    trainer.train()
    metrics = trainer.evaluate()
harness.finish("held-out loss", metrics["eval_loss"], accuracy=metrics["eval_accuracy"])
