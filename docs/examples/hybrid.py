"""A small hybrid language model: trained compiled on a recall task, then decoded from one graph.

A chat's first message lists pairs of a key and a value. Each later one has a key as its header, and
must have that key's value as its body:

    START FACTS NEWLINE k v k v k v k v END NEWLINE    START k NEWLINE v END NEWLINE    ...
"""

import torch
from torch import nn

from safeops import segment_fsm
from safeops.nn import Attention, GatedDeltaNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
START, END, NEWLINE, FACTS = range(4)
SYMBOLS, PAIRS = 12, 4
KEYS, VALUES, VOCABULARY = 4, 4 + SYMBOLS, 4 + 2 * SYMBOLS  # the first id of each kind
DIM, BATCH, STEPS = 64, 32, 250


def make_chats(count):
    keys = KEYS + torch.rand(count, SYMBOLS).argsort(1)[:, :PAIRS]
    pairs = torch.stack([keys, VALUES + torch.randint(SYMBOLS, (count, PAIRS))], 2)
    asked = pairs[torch.arange(count)[:, None], torch.rand(count, PAIRS).argsort(1)]
    facts = torch.tensor([START, FACTS, NEWLINE, *[0] * 2 * PAIRS, END, NEWLINE]).repeat(count, 1)
    questions = torch.tensor([START, 0, NEWLINE, 0, END, NEWLINE]).repeat(count, PAIRS, 1)
    facts[:, 3:-2], questions[:, :, [1, 3]] = pairs.flatten(1), asked
    return torch.cat([facts, questions.flatten(1)], 1).to(DEVICE)


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer = nn.RMSNorm(DIM), mixer
        self.mlp = nn.Sequential(
            nn.RMSNorm(DIM), nn.Linear(DIM, DIM), nn.SiLU(), nn.Linear(DIM, DIM)
        )

    def forward(self, x, cache, index):
        x = x + self.mixer(self.norm(x), cache, index)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, DIM)
        self.blocks = nn.ModuleList(map(Block, [GatedDeltaNet(DIM, 2), Attention(DIM, 2)]))
        self.head = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, VOCABULARY))

    def forward(self, tokens, caches=(None, None), index=None):
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache, index)
        return self.head(x)


@torch.compile(fullgraph=True)
def find_loss(model, chats):
    segments = segment_fsm(chats, START, END, NEWLINE, include_prefix=False)
    answers = segments.segment_mask & (segments.seg_ids > 1)  # the bodies, after the first
    labels = chats.where(answers, -100)[:, 1:]
    return nn.functional.cross_entropy(model(chats[:, :-1]).mT, labels)


torch.manual_seed(0)
model = Model().to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
for step in range(STEPS):
    loss = find_loss(model, make_chats(BATCH))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 50 == 49:
        print(f"step {step + 1}: loss {loss.item():.3f}")

# Read the facts in one call. Then feed the questions token by token, and let the model answer.
chats, known = make_chats(100), 5 + 2 * PAIRS
positions = torch.arange(chats.shape[1], device=DEVICE)
caches = [block.mixer.make_cache(*chats.shape) for block in model.blocks]
decode = torch.compile(model, fullgraph=True, mode="reduce-overhead")
written = chats.clone()
with torch.no_grad():
    model(chats[:, :known], caches, positions[:known])
    for t in range(known, chats.shape[1] - 1):
        logits = decode(written[:, t, None], caches, positions[t, None])
        if (t - known) % 6 == 2:  # a header's newline
            written[:, t + 1] = logits[:, 0].argmax(1)
recalled = (written == chats)[:, known + 3 :: 6].float().mean().item()
print(f"recalled {recalled:.0%} of the values")
