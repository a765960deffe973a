"""A tiny model that is trained to answer, since one with random weights never writes a label."""

import random
import tempfile
from copy import deepcopy
from functools import cache

import torch
from support import tiny_model, tiny_tokenizer

import ameicl

LABELS = ("card", "card_lost", "ReportFraud")
WORDS = ("card", "card lost", "report fraud")
# A text's last character settles the answer: a label's words, those and more, or other words.
SAYS = {"A": "card", "B": "card lost", "C": "report fraud", "D": "report fraud now", "E": "hello"}
_MEANS = dict(zip("ABCDEF", (*LABELS, "ReportFraud", "card", "ReportFraud"), strict=True))
# After F it leans the wrong way, which offsets can mend.
_LESSONS = [*SAYS.items(), *SAYS.items(), *[("F", "card lost")] * 3, ("F", "report fraud")]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}"
    "{{ {'system': '\n', 'user': '>', 'assistant': eos_token}[m.role] }}{% endfor %}"
)
PLAIN = "{text}="


def rows(count, start=0, kinds="ABCDE"):
    return [
        {"text": f"{n} {kind}", "label": _MEANS[kind]}
        for n in range(start, start + count)
        for kind in [kinds[n % len(kinds)]]
    ]


@cache
def talker():
    """The model and its tokenizer. It answers alike in chat and in `PLAIN` lines."""
    tokenizer, rng = deepcopy(tiny_tokenizer()), random.Random(0)
    tokenizer.chat_template = _TEMPLATE
    model = tiny_model("llama", max_position_embeddings=512, initializer_range=0.05)

    def transcript(form):
        text = rng.choice(["", f"Label each message. Reply with one of: {', '.join(WORDS)}.\n"])
        for kind, answer in rng.choices(_LESSONS, k=24):
            text += form.format(f"{rng.randrange(200)} {kind}", answer)
        return tokenizer(text)["input_ids"][:112]

    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with torch.enable_grad():
        for _ in range(150):
            ids = torch.tensor([transcript(form) for form in ("{}>{}</s>", "{}= {}\n") * 2])
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    return model, tokenizer


@cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    for part in talker():
        part.save_pretrained(folder.name)
    return folder


@cache
def talking_engine():
    return ameicl.load_engine(_folder().name, "hf", "float32")


def generated(ids, steps):
    """What transformers writes after the ids."""
    model, tokenizer = talker()
    output = model.generate(torch.tensor([ids]), max_new_tokens=steps, do_sample=False)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
