"""Fine-tune SmolLM2 with Trainer on packed chats, and then have it answer in valid JSON."""

import json
import random
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from safeops import Engine, TokenFSM
from safeops.hf import ChatCollator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ada", "Bruno", "Chen", "Dana", "Emil", "Fatima", "Goran", "Hana", "Ivo", "Jude"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"enum": CITIES},
    },
    "required": ["name", "age", "city"],
}


def make_chat(name):
    person = {"name": name, "age": random.randint(5, 95), "city": random.choice(CITIES)}
    return [
        {"role": "system", "content": "Extract."},
        {"role": "user", "content": "{name} lives in {city} and is {age}.".format(**person)},
        {"role": "assistant", "content": json.dumps(person)},
    ]


random.seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
rows = [{"messages": make_chat(random.choice(NAMES[:6]))} for _ in range(32)]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        save_strategy="no",
        remove_unused_columns=False,  # Otherwise Trainer drops the messages.
    )
    collator = ChatCollator(tokenizer, max_length=128, pack=True, model=model)
    Trainer(model, arguments, collator, rows).train()

chats = [make_chat(name) for name in NAMES[6:]]  # It hasn't seen these names.
completions = Engine(model, tokenizer, max_length=128).generate(
    [chat[:-1] for chat in chats],
    constraint=TokenFSM.from_json_schema(SCHEMA, tokenizer),
    max_new_tokens=60,
)
people = [json.loads(completion.text) for completion in completions]
for chat, person in zip(chats, people, strict=True):
    print(chat[1]["content"], "→", person)
