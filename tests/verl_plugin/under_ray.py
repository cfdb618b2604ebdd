"""What `main_ppo` needs on CPUs besides `real_on_cpu`: a rollout engine, and a gloo world.

verl loads this in each of Ray's workers, as it loads the plugin. It imports nothing of dyncp.
"""

import collections
import os
import zlib
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import tests.verl_plugin.real_on_cpu  # noqa: F401

# isort: split
from verl.workers import engine_workers
from verl.workers.rollout import base, replica

NAME = "transformers"


def _make_world(timeout_second, _real=engine_workers.initialize_global_process_group_ray):
    """verl would ask for "cpu:gloo,cpu:gloo", which torch refuses."""
    if not dist.is_initialized():
        # NCCL would read its environment now.
        Path(f"launch_order_{os.environ['RANK']}").write_text(
            os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "unset")
        )
    _real(timeout_second, backend="gloo")


class Server:
    """Samples from the weights that verl last sent, and leaves those in `weights_STEP.pt`.

    It starts from random weights, as vLLM does under verl. A prompt's draws depend only on the
    step, so runs with the same weights get the same answers, in whatever order they ask.
    """

    def __init__(self, folder, longest):
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
        self.longest = longest

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step, self.asked = step, collections.Counter()
        torch.save(weights, f"weights_{step}.pt")

    def sleep(self):
        self.step = None

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **_):
        assert self.step is not None, "verl sent no weights after the last update"
        self.asked[prompt := tuple(prompt_ids)] += 1
        seed = zlib.crc32(repr((prompt, self.step, self.asked[prompt])).encode())
        random = torch.Generator().manual_seed(seed)
        answer, log_probs = [], []
        while len(answer) < self.longest and self.model.config.eos_token_id not in answer:
            logits = self.model(torch.tensor([[*prompt, *answer]])).logits[0, -1]
            scores = (logits / sampling_params["temperature"]).log_softmax(0)
            answer.append(torch.multinomial(scores.exp(), 1, generator=random).item())
            log_probs.append(scores[answer[-1]].item())
        return replica.TokenOutput(
            token_ids=answer, log_probs=log_probs, extra_fields={"global_steps": self.step}
        )


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        server = ray.remote(Server).options(name=NAME)
        self._server_handle = server.remote(self.model_config.path, self.config.response_length)
        self._server_address, self.servers = NAME, [self._server_handle]


class Adapter(base.BaseRollout):
    """In each training worker. All of them gather the weights, and rank 0 sends them."""

    async def update_weights(self, weights, global_steps, **_):
        gathered = dict(weights)
        if dist.get_rank() == 0:
            await ray.get_actor(NAME).load.remote(gathered, global_steps)

    async def resume(self, tags):
        """The server frees no memory, so there is none to take back."""

    async def release(self):
        """As for `resume`."""


engine_workers.initialize_global_process_group_ray = _make_world
replica.RolloutReplicaRegistry.register(NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.Adapter"
