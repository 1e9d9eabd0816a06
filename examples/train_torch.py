"""A small PyTorch language model learns packed documents, with Intent's attention and loss.

Needs the `torch` extra. The text is the documentation that comes with Python, read as bytes.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn import functional

import intent.torch
from intent import nn

BYTES, WIDTH, HEADS, LAYERS = 256, 128, 2, 2
NO_LABEL = -100
Attend = Callable[..., torch.Tensor]


@intent.torch.wrap
def within_documents(q: Any, k: Any, v: Any, documents: Any) -> Any:
    return nn.attention(q, k, v, mask_fn=lambda b, h, i, j: (j <= i) & (documents[b, i] == documents[b, j]))


def with_a_dense_mask(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
    visible = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return functional.scaled_dot_product_attention(q, k, v, visible)


def with_logits(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy((x @ weight.T).mT, labels, reduction="none")


WAYS = {
    "Intent": (within_documents, intent.torch.wrap(nn.linear_cross_entropy)),
    "PyTorch": (with_a_dense_mask, with_logits),
}


class Block(torch.nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend, self.out = attend, torch.nn.Linear(WIDTH, WIDTH)
        self.qkv = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH), torch.nn.Linear(WIDTH, 3 * WIDTH))
        up, down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH), up, torch.nn.GELU(), down)

    def forward(self, x: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v, documents).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(torch.nn.Module):
    def __init__(self, attend: Attend, losses: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(BYTES, WIDTH), torch.nn.Linear(WIDTH, BYTES, bias=False)
        self.blocks, self.losses = torch.nn.ModuleList(Block(attend) for _ in range(LAYERS)), losses

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, documents)
        return self.losses(x, self.head.weight, labels).sum() / (labels != NO_LABEL).sum()


def batches(length: int) -> Iterator[torch.Tensor]:
    """Tokens, labels and documents, each [1, length]. A document is a paragraph, and its last byte has no label."""
    paragraphs = [part.encode() for text in topics.values() for part in text.split("\n\n") if part]
    places = (
        (byte, label, number)
        for number, paragraph in enumerate(itertools.cycle(paragraphs))
        for byte, label in zip(paragraph, [*paragraph[1:], NO_LABEL])
    )
    while True:
        yield torch.tensor(list(itertools.islice(places, length))).T[:, None]


def train(way: str, length: int, steps: int, compiled: bool) -> tuple[list[float], float]:
    """Each step's loss, and the seconds of the fastest step."""
    torch.manual_seed(0)
    model = Model(*WAYS[way])
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), 3e-3), [], []
    loss_of = torch.compile(model, fullgraph=True) if compiled else model
    for batch in itertools.islice(batches(length), steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, min(seconds)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096, help="bytes in a batch")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="under torch.compile")
    args = parser.parse_args(argv)
    if args.length < 2 or args.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")
    for way in WAYS:
        losses, seconds = train(way, args.length, args.steps, args.compile)
        print(f"{way:8} loss {losses[0]:.4f} to {losses[-1]:.4f}, {seconds * 1e3:.0f} ms a step")


if __name__ == "__main__":
    main()
