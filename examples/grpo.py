"""GRPO with dynamic context parallelism: sample, score, compute log-probabilities, update.

torchrun --nproc-per-node 4 examples/grpo.py

A prompt is a noisy run of one letter, of any length. The reward is for answering with that letter.
"""

import argparse
import copy
import os
from collections import Counter
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from dyncp import PackLayout, SchedulerClient, Topology, attention
from dyncp.rollouts import RolloutLoader, RolloutMicrobatch, Rollouts, RolloutStep

LETTERS, ASK, STOP, VOCABULARY = 4, 4, 5, 6
WIDTH, HEADS = 32, 2
PROMPTS, ANSWERS, ANSWER_TOKENS = 2, 6, 4  # per rank, per prompt, per answer
TOKENS_PER_RANK = 96
CLIP, KL_WEIGHT, UPDATES = 0.2, 0.01, 2


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, layout: PackLayout) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            q, k, v = self.qkv(self.embedding(tokens)).view(len(tokens), 3, HEADS, -1).unbind(1)
            logits: Tensor = self.head(attention(q, k, v, layout).flatten(1))
        return logits


@torch.no_grad()
def sample(policy: Policy, loader: RolloutLoader) -> Rollouts:
    """This rank's rollouts and their advantages. A real job asks an inference engine here."""
    longest = dist.get_world_size() * TOKENS_PER_RANK - ANSWER_TOKENS - 1
    tokens, masks, rewards = [], [], []
    for _ in range(PROMPTS):
        letter = int(torch.randint(LETTERS, ()))
        length = int(torch.empty(()).log_normal_(3.2, 1.1).clamp(4, longest))
        noisy = torch.where(torch.rand(length) < 0.25, torch.randint(LETTERS, (length,)), letter)
        prompt = [*noisy.tolist(), ASK]
        for answer in generate(policy, prompt, loader):
            tokens.append(prompt + answer)
            masks.append([False] * len(prompt) + [True] * len(answer))
            rewards.append(answer.count(letter) / ANSWER_TOKENS)
    scores = torch.tensor(rewards).view(PROMPTS, ANSWERS)
    advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
    return Rollouts(
        tokens, masks, per_sample={"reward": scores.flatten(), "advantage": advantages.flatten()}
    )


def generate(policy: Policy, prompt: list[int], loader: RolloutLoader) -> list[list[int]]:
    texts = torch.tensor([prompt] * ANSWERS, device=loader.device)
    for _ in range(ANSWER_TOKENS):
        lengths = [texts.size(1)] * ANSWERS
        layout = PackLayout(lengths, lengths, loader.groups[1], loader.device)
        logits = policy(texts.flatten(), layout).view(ANSWERS, -1, VOCABULARY)[:, -1]
        texts = torch.cat([texts, logits.float().softmax(-1).multinomial(1)], 1)
    answers = texts[:, len(prompt) :].tolist()
    return [each[: each.index(STOP) + 1] if STOP in each else each for each in answers]


def log_probs(model: nn.Module, mb: RolloutMicrobatch) -> Tensor:
    """Of each label, and 0 outside the answers."""
    logits = model(mb.tokens, mb.layout)
    wide = torch.promote_types(logits.dtype, torch.float32)
    return -cross_entropy(logits.to(wide), mb.labels, reduction="none")


@torch.no_grad()
def add_log_probs(batch: Rollouts, loader: RolloutLoader, **models: nn.Module) -> None:
    step = loader.plan(batch, forward_only=True)
    for name, model in models.items():
        batch.per_token[name] = step.gather_at_labels([log_probs(model, mb) for mb in step])


def sample_losses(model: nn.Module, mb: RolloutMicrobatch) -> Tensor:
    """For each sample that this rank owns, the mean loss of its answer's tokens."""
    new = log_probs(model, mb)
    ratio, advantage = (new - mb.at_labels("old")).exp(), mb.at_labels("advantage")
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    drift = mb.at_labels("reference") - new
    losses = KL_WEIGHT * (drift.exp() - drift - 1) - gain
    return mb.sum_per_sample(losses) / mb.sum_per_sample(mb.loss_mask)


def backward(model: DistributedDataParallel, step: RolloutStep) -> None:
    for mb in step:
        with nullcontext() if mb.is_last else model.no_sync():
            (sample_losses(model, mb).sum() * mb.sample_scale).backward()


def train(loader: RolloutLoader, iterations: int, seed: int) -> None:
    torch.manual_seed(seed)
    policy = Policy().to(loader.device)
    reference, model = copy.deepcopy(policy), DistributedDataParallel(policy)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    for iteration in range(iterations):
        batch = loader.share(sample(policy, loader))
        add_log_probs(batch, loader, old=policy, reference=reference)
        step = loader.plan(batch)
        for _ in range(UPDATES):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            reward = torch.as_tensor(batch.per_sample["reward"]).mean()
            sizes = dict(sorted(Counter(mb.cp_size for mb in step.plan.microbatches).items()))
            print(f"iteration {iteration} reward {reward:.3f} packs by CP size {sizes}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-iters", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--scheduler-addr", help="plan on a running `dyncp serve --no-dataset`")
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    topology = Topology(dist.get_world_size(), max_tokens_per_rank=TOKENS_PER_RANK)
    with (
        SchedulerClient(args.scheduler_addr) if args.scheduler_addr else nullcontext() as client,
        RolloutLoader(topology, client=client, vocab_size=VOCABULARY) as loader,
    ):
        train(loader, args.train_iters, args.seed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
