"""How well a language model predicts a text, and how near it is to the dense model."""

import math
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss


class Scores(NamedTuple):
    perplexity: float
    kl: float
    """From the dense model, in nats for each token."""


@torch.no_grad()
def logits_on(model: Any, windows: Tensor) -> list[Tensor]:
    return [model(ids).logits[0].cpu() for ids in windows.to(model.device).split(1)]


def scores_of(logits: list[Tensor], dense_logits: list[Tensor], windows: Tensor) -> Scores:
    losses, kls = [], []
    for found, wanted, ids in zip(logits, dense_logits, windows.cpu(), strict=True):
        ours, theirs = (each.float().log_softmax(-1) for each in (found, wanted))
        losses.append(float(nll_loss(ours[:-1], ids[1:])))
        kls.append(float(kl_div(ours, theirs, reduction="batchmean", log_target=True)))
    return Scores(math.exp(statistics.fmean(losses)), statistics.fmean(kls))
