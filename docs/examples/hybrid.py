"""A small hybrid language model: trained compiled on a recall task, then run by an Engine.

A chat's first message lists pairs of a key and a value. Each later one has a key as its header, and
must have that key's value as its body:

    START FACTS NEWLINE k v k v k v k v END NEWLINE    START k NEWLINE v END NEWLINE    ...
"""

import torch
from torch import nn

from safeops import Engine, segment_fsm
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
    """`vocab_size`, `mixers`, `hidden_states` and `logits` are what an Engine needs."""

    vocab_size = VOCABULARY

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, DIM)
        self.blocks = nn.ModuleList(map(Block, [GatedDeltaNet(DIM, 2), Attention(DIM, 2)]))
        self.head = nn.Sequential(nn.RMSNorm(DIM), nn.Linear(DIM, VOCABULARY))

    def mixers(self):
        return [block.mixer for block in self.blocks]

    def hidden_states(self, tokens, caches=(None, None), indices=(None, None)):
        x = self.embedding(tokens)
        for block, cache, index in zip(self.blocks, caches, indices, strict=True):
            x = block(x, cache, index)
        return x

    def logits(self, hidden):
        return self.head(hidden)

    def forward(self, tokens):
        return self.logits(self.hidden_states(tokens))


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

# Cut each chat before one of its answers, and let the model write the value and the END after it.
chats, first_answer = make_chats(100).tolist(), 8 + 2 * PAIRS
cuts = [first_answer + 6 * (n % PAIRS) for n in range(len(chats))]
prompts = [chat[:cut] for chat, cut in zip(chats, cuts, strict=True)]
answers = Engine(model, max_length=64).generate(prompts, eos_token_id=END)
right = [x.tokens == [chat[cut], END] for x, chat, cut in zip(answers, chats, cuts, strict=True)]
recalled = sum(right) / len(right)
print(f"recalled {recalled:.0%} of the values")
