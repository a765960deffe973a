"""The loop that people write with transformers alone, as a peer to measure against."""

from typing import Any

import numpy as np
import torch

from ameicl.engine.job import Job, Readings, blank_logprobs, length, unpack

BATCH = 16


@torch.inference_mode()
def plain_loop(model: Any, job: Job) -> Readings:
    """Whole sequences, padded on the left, with logits only where a label is read."""
    sequences = job.sequences()
    keep = max(labels.longest for labels in job.labels)
    reads: list[list[tuple[int, int, int, int]]] = []  # per sequence: call, label, position, token
    for call, labels in enumerate(job.labels):
        first = len(reads)
        reads += [[] for _ in labels.paths]
        for label, path, offset, token in labels.reads.T.tolist():
            reads[first + path].append(
                (call, label, offset - length(labels.paths[path]) - 1, token)
            )
    scores = blank_logprobs(job)
    for start in range(0, len(sequences), BATCH):
        batch = sequences[start : start + BATCH]
        tokens = np.full((len(batch), max(map(length, batch))), -1)
        for row, ids in zip(tokens, batch, strict=True):
            row[-length(ids) :] = unpack(ids)
        inputs = torch.from_numpy(tokens).to(model.device)
        mask = (inputs >= 0).long()
        logits = model(
            input_ids=inputs.clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0),
            logits_to_keep=keep,
            use_cache=False,
        ).logits
        wanted = [(row, *read) for row in range(len(batch)) for read in reads[start + row]]
        rows, calls, columns, positions, label_tokens = map(list, zip(*wanted, strict=True))
        found = logits.float().log_softmax(dim=-1)[rows, positions, label_tokens]
        np.add.at(scores, (calls, columns), found.cpu().numpy())
    return Readings({"logprobs": scores}, sum(map(length, sequences)))
