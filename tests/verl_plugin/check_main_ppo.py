"""verl's `main_ppo` under Ray, on two CPU ranks. scripts/check_verl.sh runs this.

The plugin's flags are read from the manual. Each job has a network namespace with loopback alone,
and a PID namespace, with which all of Ray's processes end.
"""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.huggingface.models import SMALL, save_model

pytestmark = pytest.mark.timeout(1800)

ROOT = Path(__file__).parents[2]
STAND_INS = "tests.verl_plugin.under_ray"
MODULES = "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES"
FORWARD, UPDATE = "a forward pass", "an update"
BUDGET = 64
PROMPTS = [70, 9, 24, 13, 17, 66, 30, 5]  # two are longer than one rank's budget

REWARD = """
def compute_score(solution_str, **_):
    return sum(int(word) % 2 for word in solution_str.split()) / 8
"""
ON_CPUS = [
    "+ray_kwargs.ray_init.num_gpus=2",  # Ray only counts them
    "ray_kwargs.ray_init.num_cpus=16",
    "+ray_kwargs.ray_init.include_dashboard=False",
    "+ray_kwargs.ray_init.object_store_memory=100000000",
    "actor_rollout_ref.rollout.name=transformers",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "+critic.model.override_config.attn_implementation=sdpa",
]
SMALL_JOB = [
    "trainer.n_gpus_per_node=2",
    "trainer.logger=[file]",
    "trainer.default_local_dir=checkpoints",
    "data.train_batch_size=4",
    "data.seed=0",
    "data.max_prompt_length=80",
    "data.max_response_length=8",
    "data.dataloader_num_workers=0",
    "actor_rollout_ref.rollout.n=4",
    "actor_rollout_ref.rollout.temperature=0.8",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "reward.num_workers=1",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
GRPO = [
    "algorithm.adv_estimator=grpo",
    "trainer.total_training_steps=4",
    "trainer.save_freq=3",
    "trainer.val_before_train=False",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.ppo_epochs=2",
    "actor_rollout_ref.actor.use_kl_loss=True",
    "actor_rollout_ref.actor.entropy_coeff=0.01",
    # Adam would magnify the rounding of small gradients. Momentum gives a resume state to restore.
    "actor_rollout_ref.actor.optim.optimizer=SGD",
    "actor_rollout_ref.actor.optim.lr=0.1",
    "+actor_rollout_ref.actor.optim.override_optimizer_config.momentum=0.5",
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",
    "+actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype=fp32",
]
# verl's defaults: a critic, bfloat16, AdamW, and validation before the first step.
PPO = [
    "trainer.total_training_steps=2",
    "trainer.save_freq=2",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.rollout.val_kwargs.do_sample=True",
    "actor_rollout_ref.rollout.val_kwargs.temperature=1",
]
# verl's engine cannot split a sample, and packs only with FlashAttention.
VERLS_ENGINE = [
    f"{MODULES}={STAND_INS}",
    "actor_rollout_ref.actor.strategy=fsdp2",
    "actor_rollout_ref.actor.use_dynamic_bsz=True",
    "actor_rollout_ref.model.use_remove_padding=False",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=False",
]


class Job(NamedTuple):
    folder: Path
    output: str
    metrics: dict  # by step

    def weights(self, step):
        """As the rollout engine got them."""
        return torch.load(self.folder / f"weights_{step}.pt")

    def plans(self):
        """From each line that the plugin logs: the pass, its budget, CP sizes and saved tokens."""
        line = r"dyncp planned (.*) within (\d+) .* CP sizes (\[.*\]).* save (\d+) of"
        found = re.findall(line, self.output)
        return [(kind, *map(json.loads, numbers)) for kind, *numbers in found]


def documented_flags():
    """With a small budget, and with the stand-ins loaded ahead of the plugin."""
    manual = (ROOT / "docs/reinforcement-learning.md").read_text()
    command = re.search(r"python -m verl.trainer.main_ppo \.\.\.(.*?)```", manual, re.DOTALL)[1]
    command = command.replace("\\\n", "").replace("=8192", f"={BUDGET}")
    return [
        re.sub(f"(?<={re.escape(MODULES)}=).*", rf"'{STAND_INS},\g<0>'", flag)
        for flag in shlex.split(command)
    ]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The flags for a tiny Llama whose words are numbers, and which is rewarded for odd ones."""
    folder = tmp_path_factory.mktemp("inputs")
    model = save_model(folder / "model", "llama")
    words = ["<pad>", "<s>", "</s>", *map(str, range(3, SMALL["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False)),
        chat_template="<s> {% for message in messages %}{{ message.content }} {% endfor %}",
    ).save_pretrained(model)
    random = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, len(words), (n,), generator=random).tolist() for n in PROMPTS]
    rows = [
        {
            "prompt": [{"role": "user", "content": " ".join(map(str, prompt))}],
            "data_source": "numbers",
            "reward_model": {"ground_truth": ""},
        }
        for prompt in prompts
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "prompts.parquet")
    (folder / "reward.py").write_text(REWARD)
    return [
        *(f"{role}.model.path={model}" for role in ("actor_rollout_ref", "critic")),
        *(f"data.{split}_files={folder}/prompts.parquet" for split in ("train", "val")),
        f"reward.custom_reward_function.path={folder}/reward.py",
    ]


def main_ppo(folder, *flags):
    # Even without its dashboard and its usage statistics, Ray asks the clouds' metadata services
    # where it runs, unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    program = [sys.executable, "-m", "verl.trainer.main_ppo", *ON_CPUS, *SMALL_JOB, *flags]
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    # torch looks up the name of each peer. Without a resolver's address, that stays on loopback.
    start = 'ip link set lo up && mount --bind /dev/null /etc/resolv.conf && "$@"'
    with (
        tempfile.TemporaryDirectory() as sockets,  # their paths must be short
        (folder / "output.log").open("w+") as log,
    ):
        environment = {
            "PATH": f"{os.environ['PATH']}:/usr/sbin",
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "TQ_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": sockets,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so Ray looks for no address but loopback
            "RAY_DEDUP_LOGS": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        status = subprocess.call(
            [*alone, "sh", "-c", start, "sh", *program],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            timeout=600,
        )
        log.seek(0)
        output = log.read()
    assert status == 0, output[-8000:]
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return Job(folder, output, {line["step"]: line["data"] for line in lines})


@pytest.fixture(scope="module")
def grpo(inputs, tmp_path_factory):
    return main_ppo(tmp_path_factory.mktemp("grpo"), *inputs, *GRPO, *documented_flags())


def assert_same_steps(job, other):
    """In each step of `other`: the logged values, and each weight's change since the start."""
    start = job.weights(0)
    for step, logged in other.metrics.items():
        for name in ("critic/score/mean", "actor/entropy", "actor/loss", "actor/grad_norm"):
            assert job.metrics[step][name] == pytest.approx(logged[name], rel=1e-4), (step, name)
        found = job.weights(step)
        for name, weight in other.weights(step).items():
            change = (weight - start[name]).abs().max().item()
            assert change > 0
            # The relative part is float32's rounding of the weight itself.
            torch.testing.assert_close(found[name], weight, rtol=1e-6, atol=1e-4 * change)


def assert_planned(job, passes):
    kinds, budgets, sizes, saved = zip(*job.plans(), strict=True)
    assert sorted(kinds) == sorted(passes)
    assert set(budgets) == {BUDGET} and 2 in map(max, sizes) and min(saved) > 0


def test_the_documented_flags_load_the_plugin_before_the_first_process_group(grpo):
    assert [path.read_text() for path in grpo.folder.glob("launch_order_*")] == ["1", "1"]
    assert_planned(grpo, [f"{kind} of a language_model" for kind in (FORWARD, FORWARD, UPDATE)])


def test_log_probabilities_are_those_of_the_rollout_engine_in_every_step(grpo):
    assert list(grpo.metrics) == [1, 2, 3, 4]
    assert max(each["training/rollout_probs_diff_max"] for each in grpo.metrics.values()) <= 1e-5


def test_updates_match_verls_own_engine(grpo, inputs, tmp_path):
    stock = main_ppo(tmp_path, *inputs, *GRPO, *VERLS_ENGINE)
    assert not stock.plans() and stock.metrics.keys() == grpo.metrics.keys()
    assert {path.read_text() for path in tmp_path.glob("launch_order_*")} == {"unset"}
    assert_same_steps(grpo, stock)


def test_a_resumed_job_repeats_the_step_after_its_checkpoint(grpo, inputs, tmp_path):
    saved = shutil.copytree(grpo.folder / "checkpoints", tmp_path / "checkpoints")
    assert (saved / "global_step_3/actor/dyncp_base_model.json").exists()
    shutil.rmtree(saved / "global_step_4")
    (saved / "latest_checkpointed_iteration.txt").write_text("3")
    resumed = main_ppo(tmp_path, *inputs, *GRPO, *documented_flags())
    assert list(resumed.metrics) == [4]
    assert_same_steps(grpo, resumed)


def test_ppo_trains_and_saves_its_critic_within_the_documented_budget(inputs, tmp_path):
    job = main_ppo(tmp_path, *inputs, *PPO, *documented_flags())
    roles = "language_model", "value_model"
    assert_planned(job, [f"{kind} of a {role}" for kind in (FORWARD, UPDATE) for role in roles])
    for role in ("actor", "critic"):
        assert all(0 < job.metrics[step][f"{role}/grad_norm"] < math.inf for step in (1, 2))
        assert (tmp_path / "checkpoints/global_step_2" / role / "dyncp_base_model.json").exists()
