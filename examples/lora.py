"""LoRA with `peft` on a small Llama, with gradients accumulated over several batches.

Backward, clipping and the optimizer are all compiled. The task is to count on from any token.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import torchweft

VOCABULARY = 32
BATCHES_PER_UPDATE = 4


def counting(rows, length):
    return (torch.randint(VOCABULARY, (rows, 1)) + torch.arange(length)) % VOCABULARY


def train(compiles="step", updates=50, layers=2):
    """`compiles` is "step", "model" or None."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(LlamaForCausalLM(config), adapters)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01)

    def step(ids, is_last):
        loss = model(input_ids=ids, labels=ids).loss / BATCHES_PER_UPDATE
        loss.backward()
        if is_last:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    if compiles == "step":
        step = torchweft.compile_step(step, model, optimizer)
    elif compiles == "model":
        model.compile(backend="weft")
    is_last = [n == BATCHES_PER_UPDATE - 1 for n in range(BATCHES_PER_UPDATE)]
    losses = [sum(step(counting(4, 16), last) for last in is_last) for _ in range(updates)]
    return model, torch.stack(losses)


if __name__ == "__main__":
    _, losses = train()
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    print(torchweft.explain())
