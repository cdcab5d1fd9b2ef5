"""Label a real chat's tokens, and pull out each message's body."""

import torch
from transformers import AutoTokenizer

from safeops import segment_fsm

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is Paris."},
]

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokens = tokenizer.apply_chat_template(CHAT, return_tensors="pt").input_ids[0]
start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
# A newline merges with any indentation after it, so many tokens can end a header.
newlines = tuple(i for i in range(len(tokenizer)) if tokenizer.decode([i]).startswith("\n"))

label = torch.compile(segment_fsm, fullgraph=True)
segments = label(tokens, start, end, newlines, include_prefix=False)

body = segments.segment_mask & ~segments.class_mask
messages = [tokenizer.decode(tokens[body & (segments.seg_ids == n + 1)]) for n in range(len(CHAT))]

for token, state, message in zip(tokens, segments.states, segments.seg_ids, strict=True):
    print(f"message {message}  state {state}  {tokenizer.decode(token)!r}")
print(messages)
