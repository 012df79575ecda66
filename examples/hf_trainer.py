"""Hugging Face `Trainer` on a small BERT, with each batch padded to its longest sequence.

The task is to tell whether most of a sequence's tokens come from the upper half of the vocabulary.
"""

import contextlib
import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import torchweft

VOCABULARY = 32


def sequences(count):
    drawn = [torch.randint(1, VOCABULARY, (n,)) for n in torch.randint(3, 30, (count,))]
    return [{"input_ids": ids, "labels": int(ids.median() >= VOCABULARY // 2)} for ids in drawn]


def padded(examples):
    ids = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    labels = torch.tensor([example["labels"] for example in examples])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def train(folder, compiles="loop", examples=2000, layers=2, dropout=0.1):
    """`compiles` is "loop", "model" or None."""
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=2,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        # Left unset, the first forward would set it, and the second would compile again.
        problem_type="single_label_classification",
    )
    model = BertForSequenceClassification(config)
    if compiles == "model":
        # Not `torch_compile_backend="weft"`: Accelerate takes only the names on its own list.
        model.compile(backend="weft", dynamic=True)
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        learning_rate=2e-3,
        logging_steps=0.2,
        eval_strategy="epoch",
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, padded, sequences(examples), sequences(examples // 4))
    with torchweft.training() if compiles == "loop" else contextlib.nullcontext():
        trainer.train()
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkpoints:
        train(checkpoints)
    print(torchweft.explain())
