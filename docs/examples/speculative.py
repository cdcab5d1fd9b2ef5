"""Guess several tokens, check them in one step, and roll back the wrong ones. The answers are
those of greedy decoding. Guesses come from the text so far; a small model could make them too."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from safeops.hf import Decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Repeat this sentence: The quick brown fox jumps over the lazy dog.",
    "Repeat this sentence: Paris lies on the Seine, and London lies on the Thames.",
]
GUESSES, NEW_TOKENS = 4, 24

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
model.requires_grad_(False)
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids

decoder = Decoder(model, len(prompts), max_length=128, page_size=16)
pages = decoder.make_allocator()
step = torch.compile(decoder, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)


def guess(text):
    """What followed the last token the previous time that it appeared."""
    earlier = max((n for n, token in enumerate(text[:-1]) if token == text[-1]), default=0)
    return (text[earlier + 1 :] + [0] * GUESSES)[:GUESSES]


# The cache holds all of a text but its last token, which each step feeds before the guesses.
texts = [list(prompt) for prompt in prompts]
for n, text in enumerate(texts):
    decoder(torch.tensor([text[:-1]], device=device), pages.reserve([n], len(text) - 1))

steps = 0
while running := pages.ids:
    fed = [texts[n][-1:] + guess(texts[n]) for n in running]
    idle = [[0] * (1 + GUESSES)] * (len(texts) - len(running))
    index = pages.reserve(running, 1 + GUESSES, batch_size=len(texts))
    choices = step(torch.tensor(fed + idle, device=device), index).argmax(-1).tolist()
    steps += 1

    for n, tokens, chosen in zip(running, fed, choices, strict=False):
        for choice, guessed in zip(chosen, [*tokens[1:], None], strict=True):
            texts[n].append(choice)
            done = choice == tokenizer.eos_token_id or len(texts[n]) - len(prompts[n]) == NEW_TOKENS
            if done or choice != guessed:
                break
        if done:
            pages.free(n)
        else:
            pages.truncate(n, len(texts[n]) - 1)
decoder.check()

answers = [text[len(prompt) :] for prompt, text in zip(prompts, texts, strict=True)]
for question, answer in zip(QUESTIONS, answers, strict=True):
    print(f"{question}\n  {tokenizer.decode(answer, skip_special_tokens=True)}")
print(f"{max(map(len, answers))} tokens in {steps} steps")
