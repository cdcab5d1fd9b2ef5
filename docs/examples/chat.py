"""Answer three prompts of different lengths in one batch, from one compiled decode graph."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from safeops.hf import Decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "I have three apples and buy two more. Tell me in one sentence how many I have now.",
]
NEW_TOKENS = 24

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
batch = tokenizer.apply_chat_template(
    [[{"role": "user", "content": prompt}] for prompt in PROMPTS],
    add_generation_prompt=True,
    padding=True,
    return_tensors="pt",
).to(device)

decoder = Decoder(model, batch_size=len(PROMPTS), max_length=256)
decode = torch.compile(
    decoder, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None
)

with torch.no_grad():
    # Real tokens count from 0, and the padding on the left comes out as -1.
    positions = batch.attention_mask.cumsum(1) - 1
    tokens = decoder(batch.input_ids, positions, last_only=True).argmax(-1)
    positions = batch.attention_mask.sum(1, keepdim=True)

    answers = [tokens]
    for _ in range(NEW_TOKENS - 1):
        # A sequence that has ended becomes padding. Shapes stay the same, and so does the graph.
        positions = positions.masked_fill(tokens == tokenizer.eos_token_id, -1)
        tokens = decode(tokens, positions).argmax(-1)
        tokens = tokens.masked_fill(positions < 0, tokenizer.eos_token_id)
        positions = positions + 1
        answers.append(tokens)
    answers = torch.cat(answers, dim=1)
decoder.check()

for prompt, answer in zip(PROMPTS, answers, strict=True):
    print(f"{prompt}\n  {tokenizer.decode(answer, skip_special_tokens=True)}")
