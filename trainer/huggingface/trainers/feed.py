"""Plans, reads and packs a trainer's batches in a thread, ahead of the model."""

from __future__ import annotations

import functools
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.client import SchedulerClient
from scheduler_service.client.flags import DEFAULT_TIMEOUT_SECONDS
from scheduler_service.client.reporter import Reporter
from scheduler_service.data import BatchSpec, Row, Samples
from scheduler_service.errors import InputError
from scheduler_service.job import JobSpec, Member, PlanSlice
from scheduler_service.planning import CostModel, Prefixes, plan_batch
from scheduler_service.planning.batch import budgets_with_images, no_room_for_images
from scheduler_service.planning.topology import fit_alone
from scheduler_service.prefix_finding import find_prefixes
from scheduler_service.schedule import slice_in_memory

from ... import host_exchange as exchange
from ...agreement import Agreement
from ...loader.core import LoaderCore, ReadSamples
from ...loader.packing import Packer
from ...loader.revisions import Adoption, Revision, Revisions
from ...loader.skipping import IterationSet
from ...loader.status import StatusTracker
from ...loader.step import Step
from ...rollouts.batch import FlatBatch
from ...rollouts.planning import plan_step
from ...runtime import Runtime, comparable_cost
from .batches import TrainerBatches
from .records import damaged, read_record
from .rows import Lengths, Rows
from .shared_rows import read_once_in_each_group

if TYPE_CHECKING:
    from .image_rows import ImageRows

STEP = "dyncp_step"
ROWS = "dyncp_rows"


class Feed:
    """The steps of one `train` or `evaluate`. Every rank makes the same calls.

    Attributes:
        runtime: A run that meets its first image late replaces it, with one on the same groups.
        training, evaluation: A `LoaderCore` for each, with its own prefetch thread, since an
            evaluation runs in the middle of an epoch.
        depth: The number of steps that those threads work ahead.
        stream_lock: Lets them read streams only in turn. A stream for evaluation is often cut
            from the one for training, and then shares its state and its tokenizer. It also
            guards a user's own collator of images.
    """

    def __init__(
        self, runtime: Runtime, args: Any, *, scheduler_addr: str | None, calibrate: bool
    ) -> None:
        """`args` are the trainer's."""
        self.runtime, agreement = runtime, runtime._agreement
        self._close_groups = runtime.close
        run_id = agreement.gather(uuid.uuid4().hex[:12])[0]
        run_name = str(args.run_name or args.output_dir or "")[-100:]
        self._member = Member(
            run_id, agreement.rank, agreement.rank, agreement.size, socket.gethostname(), run_name
        )
        self._client = None
        self._reporter: Reporter | None = None
        self._status: StatusTracker | None = None
        # The client must time out before the ranks do, since its error names the cause.
        if scheduler_addr:
            patience = min(DEFAULT_TIMEOUT_SECONDS, agreement.timeout / 2)
            self._client = SchedulerClient(scheduler_addr, timeout_seconds=patience)
        self.depth: int = args.dataloader_prefetch_factor or 2
        self.stream_lock = threading.RLock()
        self._readers = ThreadPoolExecutor(args.dataloader_num_workers or 1, "dyncp-read")

        packer = Packer(runtime.topology, runtime.device, map_decoding=self._readers.map)
        self.training, self.evaluation = (
            LoaderCore(
                runtime, Agreement(agreement.timeout), packer, Revisions(Revision(0, 0, cost)), pad
            )
            for cost, pad in ((runtime.cost, True), (runtime.forward_cost, False))
        )
        if calibrate:
            self.training.adoption = Adoption(runtime.topology, self._member)

    def core(self, training: bool) -> LoaderCore:
        return self.training if training else self.evaluation

    def update_core(self, training: bool) -> bool:
        """Has a core plan for the present `runtime`, and returns whether that is a change.

        The other core may be in the middle of an epoch, and so keeps its own.
        """
        core, runtime = self.core(training), self.runtime
        if core.runtime is runtime:
            return False
        core.require_idle()
        core.runtime, core.packer = runtime, replace(core.packer, topology=runtime.topology)
        cost = runtime.cost if training else runtime.forward_cost
        core.revisions = Revisions(Revision(0, 0, cost))
        core.adoption = core.adoption and Adoption(runtime.topology, self._member)
        return True

    def measure(self, rows: Rows) -> Lengths:
        """Finds all samples' lengths, and refuses before training any that fits no group."""
        lengths = rows.measure(self.runtime._agreement)
        self.require_fit(rows.name, lengths)
        return lengths

    def require_fit(self, name: str, lengths: Lengths, first_row: int = 0) -> None:
        (longest, row), topology = lengths.longest(), self.runtime.topology
        if longest > topology.max_sample_length:
            raise InputError(
                f"row {first_row + row} of {name} has a sample of {longest} tokens, and the "
                f"largest group holds {topology.max_sample_length} ({topology.cp_sizes[-1]} ranks "
                f"× {topology.max_tokens_per_rank}); raise max_tokens_per_rank, use more ranks, or "
                "truncate the data"
            )
        if lengths.images is None:
            return
        count = len(lengths.tokens)
        load = lengths.images.load(np.arange(count), count)
        if (fitting := fit_alone(topology, lengths.tokens, load)).all():
            return
        budgets = np.where(fitting, 0, budgets_with_images(lengths.tokens, load, topology))
        sample = int(budgets.argmax())
        raise no_room_for_images(
            f"row {first_row + lengths.row_of(sample)} of {name}",
            *([int(lengths.tokens[sample])], lengths.images.take([sample]).patches, topology),
            f"raise max_tokens_per_rank to {budgets[sample]} or more. If that does not fit in "
            "memory, use more ranks, or have the processor shrink the images",
        )

    def cost_record(self) -> dict[str, Any]:
        """For a checkpoint: what the plans are priced with, as measured or fitted."""
        first_cost = comparable_cost(self.training.runtime, self.training.runtime.cost)
        return {
            "first_cost": asdict(first_cost),
            "cost": asdict(self.training.revisions.latest.cost),
        }

    def resume_cost(self, path: Path) -> None:
        """Go on with the cost in this record, unless the model, hardware or settings differ."""
        saved = read_record(path, {})
        if saved and saved.get("first_cost") == self.cost_record()["first_cost"]:
            try:
                cost = CostModel(**saved["cost"])
            except (KeyError, TypeError, ValueError) as error:
                raise damaged(path, "it has no valid cost") from error
            self.training.revisions = Revisions(Revision(0, 0, cost))

    def show_in_stats(self, global_batch_size: int) -> None:
        """Report each training step to the service, if there is one."""
        if self._client and self._reporter is None:
            runtime = self.runtime
            spec = JobSpec(BatchSpec(global_batch_size), runtime.topology, runtime.cost)
            self._reporter = self._client._report_as(spec, self._member)
            self.training.report = self._reporter.report

    def finish(self, step: Step, loss: float | None, state: Any) -> None:
        """Stops a training step's clock, and reports it. `state` is the trainer's, after it."""
        if self._reporter is not None:
            self._status = self._status or StatusTracker(state.max_steps, IterationSet())
            record = {"iteration": state.global_step - 1, "step_seconds": step.finish()}
            step.status = self._status.after(record | {"loss": loss})
            if loss is not None and loss < 0:  # as GRPO's may be; the service takes no such number
                step.status = replace(step.status, loss=None)
            self._reporter.revision = step.cost_revision
        self.training.finish(step)

    def steps(
        self, core: LoaderCore, rows: Rows, lengths: Lengths, batches: Sequence[Tensor], first: int
    ) -> Iterator[Step]:
        """A step for each batch of row numbers, numbered from `first`.

        A fault in a batch is raised on all ranks, when its turn comes.
        """
        self.runtime._agreement.require_same(
            {
                f"the order of {rows.name}": exchange.digest(
                    torch.cat([torch.zeros(0).long(), *batches])
                )
            },
            fix="give every rank the same seed, data_seed and batch size",
        )

        def plan_of(iteration: int, revision: Revision) -> tuple[PlanSlice, ReadSamples]:
            with core.agreement.together():
                core.require_wanted(iteration)
            own = self.own_slice(
                core, lengths, batches[iteration - first].numpy(), iteration, revision
            )
            if lengths.images is not None:
                core._note(f"reading the rows of iteration {iteration}, or waiting for another's")
                packs, images = own.microbatches, cast("ImageRows", rows)
                return own, read_once_in_each_group(images, lengths, packs, core, self._readers.map)
            wanted = list({row for mb in own.microbatches for row in mb.samples.rows.tolist()})
            collated = self._readers.map(lambda row: rows.read(row, lengths.of(row)), wanted)
            return own, functools.partial(pick, dict(zip(wanted, collated, strict=True)))

        return core.steps(range(first, first + len(batches)), plan_of, self.depth)

    def own_slice(
        self,
        core: LoaderCore,
        lengths: Lengths,
        rows: NDArray[np.int64],
        iteration: int,
        revision: Revision,
    ) -> PlanSlice:
        """This rank's slice of the plan for a batch of these rows. Collective."""
        planner = self._client.plan_lengths if self._client else plan_batch
        samples, topology = lengths.samples_of(rows), core.runtime.topology
        plan = exchange.plan_once(
            core.agreement,
            lambda: planner(
                samples.lengths, topology, revision.cost, patches=lengths.images_of(rows)
            ),
        )
        return slice_in_memory(plan, samples, topology.ranks, self.runtime.groups.rank, iteration)

    def plan_in_memory(
        self,
        core: LoaderCore,
        batch: FlatBatch,
        iteration: int,
        *,
        share_prefixes: bool,
        vocab_size: int,
    ) -> Step:
        """One step over a batch that every rank holds, without prefetching."""
        planner = self._client.plan_lengths if self._client else plan_batch

        def prefixes() -> Prefixes | None:
            return find_prefixes(batch.rows()) if share_prefixes else None

        return plan_step(core, batch, iteration, planner, prefixes, vocab_size)[1]

    def close(self, *, after_fault: bool) -> None:
        """After a fault, other ranks may be stuck in a collective until this one exits."""
        cores = self.training, self.evaluation
        for core in cores:
            core.stop_prefetching(0)
            core.finish()
        if self._client and after_fault:
            self._client.close()  # ends a wait for a plan
        if not after_fault or self.runtime._agreement.size == 1:
            for core in cores:
                core.require_idle()
                core.agreement.close()
            self._readers.shutdown()
            self._close_groups()
        if self._client:
            self._client.close()


def pick(collated: dict[int, dict[int, Row]], samples: Samples) -> list[Row]:
    """The planned samples, from `collated`, which is keyed by row and then by start."""
    pairs = zip(samples.rows.tolist(), samples.starts.tolist(), strict=True)
    return [collated[row][start] for row, start in pairs]


class StepLoader:
    """Steps in the form that a trainer's loop expects of its data loader.

    The trainer's loop takes `passes` (gradient_accumulation_steps) items for each optimizer step.
    The last item carries the whole step, and the others are empty. An item's `input_ids` are the
    real tokens on this rank, for the trainer to count.
    """

    dataset: Any
    epoch: int

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


def items_of(step: Step, rows: int, passes: int) -> Iterator[dict[str, Any]]:
    """What a `StepLoader` yields for one step, whose global batch has so many rows."""
    tokens = torch.cat([mb.tokens[~mb.padding_mask] for mb in step.microbatches])[None]
    for _ in range(passes - 1):
        yield _item(tokens[:, :0], None, 0)
    yield _item(tokens, step, rows)


@dataclass
class PlannedDataLoader(StepLoader):
    """The steps of a dataset that has been measured.

    Attributes:
        steps: Takes an epoch's remaining batches, and the number of the first.
    """

    dataset: Any
    batches: TrainerBatches
    steps: Callable[[Sequence[Tensor], int], Iterator[Step]]
    passes: int = 1
    skipped: int = 0  # items at the epoch's start
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.batches) * self.passes - self.skipped

    def __iter__(self) -> Iterator[dict[str, Any]]:
        done = self.skipped // self.passes
        remaining = self.batches.epoch(self.epoch)[done:]
        steps = self.steps(remaining, self.epoch * len(self.batches) + done)
        for batch, step in zip(remaining, steps, strict=True):
            yield from items_of(step, len(batch), self.passes)


class DeferredDataLoader:
    """The original's data loader, for callbacks. It is made only if one of them reads it."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    @functools.cached_property
    def _loader(self) -> Any:
        return self._make()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _item(tokens: Tensor, step: Step | None, rows: int) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), STEP: step, ROWS: rows}
