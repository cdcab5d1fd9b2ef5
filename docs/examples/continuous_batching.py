"""Serve a queue of requests from one graph. They share a system prompt's pages, join as others
leave, and have their prompts fed in pieces beside the others' decode steps."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from safeops import CacheFullError
from safeops.hf import Decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Hi!",
    "What is the capital of France?",
    "Name a fruit.",
    "Why is the sky blue?",
    "2+2?",
]
SEQUENCES, TOKENS, NEW_TOKENS = 3, 16, 20  # the first two are a step's fixed shape

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
model.requires_grad_(False)
chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids

decoder = Decoder(model, SEQUENCES + 1, max_length=128, num_pages=11, page_size=8)
pages = decoder.make_allocator()
step = torch.compile(decoder, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)

shared = next(n for n, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
decoder(torch.tensor([prompts[0][:shared]], device=device), pages.reserve(["system"], shared))

texts = [list(prompt) for prompt in prompts]  # each grows by its answer
waiting, running = list(range(len(texts))), []
while waiting or running:  # the first step is all padding, and warms the graph up
    # Each request gets its unread tokens, oldest request first, until the step is full.
    tokens, counts = [], []
    for request in running:
        unread = texts[request][pages.length(request) :][: TOKENS - len(tokens)]
        tokens += unread
        counts.append(len(unread))
    try:
        index = pages.reserve(running, counts, batch_size=SEQUENCES, length=TOKENS, packed=True)
    except CacheFullError:  # the newest request gives up its pages, and starts again later
        waiting.insert(0, running.pop())
        pages.free(waiting[0])
        continue
    tokens = torch.tensor([tokens + [0] * (TOKENS - len(tokens))], device=device)
    choices = step(tokens, index, last_only=True).argmax(-1).flatten().tolist()

    for request, choice in zip(list(running), choices, strict=False):
        text = texts[request]
        if pages.length(request) == len(text):  # else part of its prompt is still unread
            text.append(choice)
            if choice == tokenizer.eos_token_id or len(text) - len(prompts[request]) == NEW_TOKENS:
                running.remove(request)
                pages.free(request)
    if waiting and len(running) < SEQUENCES and pages.free_pages > 2:
        running.append(waiting.pop(0))
        pages.fork("system", running[-1], decoder.caches)
decoder.check()

for question, prompt, text in zip(QUESTIONS, prompts, texts, strict=True):
    print(f"{question}\n  {tokenizer.decode(text[len(prompt) :], skip_special_tokens=True)}")
