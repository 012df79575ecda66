"""TRL's SFTTrainer with LoRA: SmolLM2 learns to name a function, given its docstring."""

import tempfile

import docstrings
import harness
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def example(row):
    return {"prompt": f"Name this function: {row['text']}\nName:", "completion": f" {row['name']}"}


args = harness.start(steps=40)
set_seed(args.seed)
train, test = (Dataset.from_list([*map(example, rows)]) for rows in docstrings.load(32))
with tempfile.TemporaryDirectory() as folder:
    trainer = SFTTrainer(
        model=MODEL,
        args=SFTConfig(
            per_device_train_batch_size=2,
            learning_rate=5e-4,
            bf16=False,  # The default is for GPUs, and most CPUs only emulate it.
            model_init_kwargs={"dtype": "float32"},
            **harness.trainer_settings(args, folder),
        ),
        train_dataset=train,
        eval_dataset=test,
        peft_config=LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, task_type="CAUSAL_LM"),
    )
    trainer.train()
    metrics = trainer.evaluate()
harness.finish("held-out loss", metrics["eval_loss"])
