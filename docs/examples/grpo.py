"""GRPO in brief: sample several answers to each question, and train towards the better ones.

The reward here is for short answers. The engine reads the model's own weights, so nothing is
copied or compiled again between a training step and the next rollouts.
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from safeops import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name a fruit."]
GROUP, NEW_TOKENS, STEPS = 6, 24, 6

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
engine = Engine(model, tokenizer, max_length=128)
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids

lengths = []
for step in range(STEPS):
    # Without top_k=0, transformers' default of 50 would apply, and the samples be off-policy.
    answers = engine.generate(prompts, n=GROUP, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0)
    rewards = -torch.tensor([len(x.tokens) for x in answers], device=device).float().view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    for i, prompt in enumerate(prompts):
        group = [torch.tensor(x.tokens) for x in answers[i * GROUP : (i + 1) * GROUP]]
        tokens = pad_sequence(group, batch_first=True, padding_value=-100).to(device)
        ids = torch.cat([tokens.new_tensor(prompt).expand(GROUP, -1), tokens.clamp(min=0)], 1)
        logits = model(ids[:, :-1], logits_to_keep=tokens.shape[1], use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.mT, tokens, reduction="none")
        (advantages[i] @ losses.sum(1) / (len(answers) * NEW_TOKENS)).backward()
    optimizer.step()
    optimizer.zero_grad()
    lengths.append(-rewards.mean().item())
    print(f"step {step + 1}: {lengths[-1]:.1f} tokens an answer, such as {answers[0].text!r}")
