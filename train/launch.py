"""From a config to a finished run: check everything, start or resume, and hand over to the loop."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trapezia.console import log, warn
from trapezia.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from trapezia.errors import MachineFault, UserError
from trapezia.lock import Lock, lock_folder
from trapezia.models.checkpoint import check_mixer_code, read_model
from trapezia.models.costs import parameter_count
from trapezia.models.initialise import build_model, start_with_long_memory
from trapezia.models.language_model import LanguageModel
from trapezia.models.loading import assemble, locate
from trapezia.ranks import current_ranks, local_caches
from trapezia.runs import RunFolder
from trapezia.stopping import StopRequest, save_on_ctrl_c, stop_with_launcher
from trapezia.train import hardware
from trapezia.train.backend import agree_within_study
from trapezia.train.branch import Source, check_apart, copy_history, describe_parent, pin_source, read_source
from trapezia.train.checkpoints import Checkpoints
from trapezia.train.config import Backend, TrainConfig, with_absolute_paths
from trapezia.train.distributed import DistContext, Watchdog, init_distributed, set_environment
from trapezia.train.feed import Feed, apply_data_order, open_data
from trapezia.train.loggers import MetricsLog, truncate_metrics
from trapezia.train.loop import Loop
from trapezia.train.optim import find_optimizer
from trapezia.train.provenance import FINISHED, PreviousRun, read_previous_run, record_attempt, record_finish
from trapezia.train.resolve import Hardware, choose_recipe, grow_for_media, resolve_config, warn_of_unused_ids
from trapezia.train.schedule import split_batch

if TYPE_CHECKING:
    from trapezia.train.probe import Probe

VISIBILITY_SECONDS = 90.0  # NFS may take a minute to show another node's new file.


def train(
    config: TrainConfig,
    stop: StopRequest | None = None,
    open_feed: Callable[[TrainConfig], Feed] = open_data,
) -> dict[str, Any]:
    """Train a run to its last step, resuming it if its folder already holds it. Every rank calls this.

    Args:
        config: The run's settings, as `load_config` returns them.
        stop: Is polled after each step. When it asks for a stop, the run saves and raises `Stopped`.
        open_feed: Opens the data. Pass your own function to train on another source of batches.

    Returns:
        The summary that finished.json holds.
    """
    config, stop = with_absolute_paths(config), stop or StopRequest()
    run = config.run_folder
    check_apart(config)
    split_batch(config.batch, current_ranks().world_size)  # refuses a batch that the ranks cannot share
    device = hardware.choose_device(config.device)
    with ExitStack() as stack:
        stack.enter_context(explain_shortages(config))
        stack.enter_context(stop_with_launcher(stop))
        stack.enter_context(set_environment(local_caches()))
        watchdog = stack.enter_context(Watchdog(config.deepspeed))
        dist = stack.enter_context(init_distributed(device, config.deepspeed.collective_timeout))
        hardware.share_cores(dist)

        # Open the data, and lock the run's folder.
        with dist.sync_errors():
            config = grow_for_media(config)
            feed = open_feed(config)
        with dist.sync_errors():
            lock = stack.enter_context(lock_folder(run.path)) if dist.ranks.is_first else None
        _check_shared_disks(run, feed, lock, dist)

        # Decide all that the config leaves open.
        previous = dist.on_rank0(lambda: read_previous_run(run))
        config = replace(config, branch_from=dist.on_rank0(partial(pin_source, config, previous)))
        available = Hardware(device.type, dist.ranks.world_size, hardware.find_least_memory(dist))
        with dist.sync_errors():
            readout, config = config.model.readout, resolve_config(config, feed, previous, available)
            hardware.check_precision(config.precision, device)
            warn_of_unused_ids(config, feed)
            if feed.recipe is not None and config.model.readout != readout:
                feed = open_feed(config)  # init_from brought a readout, which the batches must follow.
        if not find_optimizer(config.optimizer).elementwise:
            hardware.check_ranks_round_alike(dist, config.optimizer.name)

        # Find where the run stands, and do what remains.
        checkpoints = Checkpoints(run, config, dist, lock, feed.tokenizer)
        start = checkpoints.latest_valid_step()
        with dist.sync_errors():
            if start and not config.allow_edited_mixer:
                check_mixer_code(run.checkpoint(start), config.model)
        if start == config.steps and dist.on_rank0(run.finished.is_file):
            log(f"{run.path} is already finished.")
            _probe_finished_run(config, feed, checkpoints, watchdog, stop)
        else:
            _train_from(start, config, feed, checkpoints, previous, watchdog, stop)
        return dist.on_rank0(lambda: FINISHED.read(run.finished))


def _train_from(
    start: int,
    config: TrainConfig,
    feed: Feed,
    checkpoints: Checkpoints,
    previous: PreviousRun | None,
    watchdog: Watchdog,
    stop: StopRequest,
) -> None:
    """Build the model and the engine, train the steps after `start`, and mark the run as finished.

    A new branch starts from its source's checkpoint instead.
    """
    run, dist = checkpoints.run, checkpoints.dist
    resumed, source = run.checkpoint(start) if start else None, None
    if config.branch_from is not None and not start:
        source = _open_source(config.branch_from, config, feed, checkpoints)
        resumed, start = source.checkpoint, source.step
    for marker in (run.finished, run.diverged):
        dist.on_rank0(partial(marker.unlink, missing_ok=True))
    config = replace(config, backend=_choose_backend(config, feed, previous, dist))
    if resumed:
        checkpoints.check_layout(resumed)
    with dist.sync_errors():
        checkpoints.recipe = choose_recipe(config, feed, resumed)
        feed = apply_data_order(feed, config, resumed, source)
        checkpoints.data_order = feed.order
        model = build_initial_model(config, feed.tokenizer, is_resumed=start > 0)
    probe = _open_probe(config, feed, dist, is_resumed=start > 0 and source is None)
    peak_flops = sum(dist.all_gather(hardware.find_peak_flops(config, dist.device)))

    from trapezia.train.engine import Engine  # DeepSpeed is slow to import, so every check comes first.

    with closing(Engine(model, config, dist)) as engine:
        if resumed:
            watchdog.expect(f"loading step {start:,}", slow=True)
            with dist.sync_errors():
                engine.load_state(resumed)
        facts = {
            "from_step": start,
            "ranks": dist.ranks.world_size,
            "hosts": sorted(set(dist.all_gather(socket.gethostname()))),
            "device": hardware.device_name(dist.device),
            "peak_flops": peak_flops,
        }
        parent = dist.on_rank0(partial(describe_parent, source, config, feed.fingerprint)) if source else None
        dist.on_rank0(lambda: record_attempt(run, config, feed, previous, facts, parent))
        if source is not None:
            dist.on_rank0(lambda: copy_history(source.run, run))
        skipped = dist.on_rank0(lambda: truncate_metrics(run, start))
        with dist.sync_errors():
            metrics = MetricsLog(run, start + 1, config.loggers, writes=dist.ranks.is_first)
        log(_describe_start(config, dist, start))
        # The checkpoints close before the metrics, because a save flushes the metrics.
        with metrics, closing(checkpoints), save_on_ctrl_c(stop):
            if source is not None:  # After this save, the branch needs its source no more.
                watchdog.expect(f"saving step {start:,}", slow=True)
                checkpoints.begin_save(engine, metrics, start)
                checkpoints.finish_save()
            loop = Loop(config, dist, feed, engine, checkpoints, metrics, probe, watchdog, stop, peak_flops)
            loop.run(start, skipped)
    dist.on_rank0(lambda: record_finish(run, config, loop.pause_seconds))
    if reason := dist.on_rank0(run.divergence):
        warn(f"The run has diverged, and reports will give it no verdict. {reason}")


def _open_source(path: str, config: TrainConfig, feed: Feed, checkpoints: Checkpoints) -> Source:
    """Read the run that a new branch begins from, and check its checkpoint as a resumed run's is checked."""
    source = checkpoints.dist.on_rank0(lambda: read_source(path))
    checkpoints.check_source(source.checkpoint)
    with checkpoints.dist.sync_errors():
        _check_same_tokenizer(source.checkpoint, feed.tokenizer)
        if not config.allow_edited_mixer:
            check_mixer_code(source.checkpoint, config.model)
    return source


def build_initial_model(
    config: TrainConfig, tokenizer: Tokenizer | None, *, is_resumed: bool
) -> LanguageModel:
    """Build a new model, or load the one in `init_from`. A resumed run overwrites its weights afterwards."""
    if config.init_from is None or is_resumed:
        model = build_model(config.model, config.seed)
        if config.task.name is not None:
            start_with_long_memory(model, config.task.initial_step, config.task.initial_decay)
    else:
        folder = locate(config.init_from)
        _check_same_tokenizer(folder, tokenizer)
        stored = read_model(folder, config.model.has_own_mixer, config.allow_edited_mixer)
        if stored.config != config.model:  # The data adds media, whose projections start afresh.
            weights = build_model(config.model, config.seed).state_dict() | stored.weights
            stored = replace(stored, config=config.model, weights=weights)
        model = assemble(stored)
    model.backend, model.activation_checkpointing = config.backend, config.activation_checkpointing
    return model


def _check_same_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> None:
    if tokenizer and has_tokenizer(folder) and load_tokenizer(folder).fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"The model in {folder} was trained with another tokenizer than the data's, so its ids mean "
            "other things.",
            f"Prepare the data with --tokenizer {folder}.",
        )


def _check_shared_disks(run: RunFolder, feed: Feed, lock: Lock | None, dist: DistContext) -> None:
    """Refuse nodes with disks of their own, which would train on different data or scatter a checkpoint."""
    if len(set(dist.all_gather(feed.fingerprint))) > 1:
        raise UserError("The ranks find different data at data.path.", "Give every node the same copy.")
    lock_file = run.path / dist.all_gather(lock.file.relative_to(run.path) if lock else Path())[0]
    deadline = time.monotonic() + VISIBILITY_SECONDS
    with dist.sync_errors():
        while not lock_file.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"{run.path} on {socket.gethostname()} is not the folder that the first rank writes.",
                    "Put --run_dir on a file system that all nodes share.",
                )
            time.sleep(0.2)


def _choose_backend(
    config: TrainConfig, feed: Feed, previous: PreviousRun | None, dist: DistContext
) -> Backend:
    try:
        return agree_within_study(config, dist, media=feed.recipe is not None)
    except UserError as error:
        # A node whose kernels fail their check calls for another node, and not for another backend.
        if isinstance(error, MachineFault) or previous is None or previous.config.backend != config.backend:
            raise
        raise UserError(
            str(error), "The run has used it so far; name another with --backend to go on."
        ) from error


def _open_probe(config: TrainConfig, feed: Feed, dist: DistContext, *, is_resumed: bool) -> "Probe | None":
    if not (config.probe.data and feed.tokenizer):
        return None
    from trapezia.train.probe import open_probe  # It imports the evaluators, which most runs do not need.

    try:
        with dist.sync_errors():
            return open_probe(config, feed.tokenizer, dist)
    except UserError as error:
        if not is_resumed:
            raise
        # The books were there when the run began. An outage must not keep it from going on.
        warn(f"Resuming without the probe, whose checkpoints are kept for the next start. {error}")
        return None


def _probe_finished_run(
    config: TrainConfig, feed: Feed, checkpoints: Checkpoints, watchdog: Watchdog, stop: StopRequest
) -> None:
    """Probe the checkpoints of a finished run that were kept because their probe had failed."""
    steps = checkpoints.dist.on_rank0(checkpoints.unprobed_steps)
    if steps and (probe := _open_probe(config, feed, checkpoints.dist, is_resumed=True)):
        for step in steps:
            watchdog.expect(f"the probe of step {step:,}", slow=True)
            probe.measure(step, stop)


def _describe_start(config: TrainConfig, dist: DistContext, start: int) -> str:
    ranks, device = dist.ranks.world_size, hardware.device_name(dist.device)
    micro, accumulation = split_batch(config.batch, ranks)
    context = config.data.context if config.task.name is None else f"at most {config.task.last_length}"
    compiled = ", compiled" if config.compile else ""
    action = f"Resuming from step {start:,} of {config.steps:,}" if start else f"Starting {config.run_dir}"
    return (
        f"{parameter_count(config.model):,} parameters on {device}, in {config.precision}, with ZeRO "
        f"{config.deepspeed.zero_stage} and the {config.backend} scan{compiled}. A step is {ranks} × "
        f"{accumulation} × {micro} × {context} tokens (ranks × micro-batches × samples × context).\n{action}."
    )


@contextmanager
def explain_shortages(config: TrainConfig) -> Iterator[None]:
    """Turn a full device or a full disk into a message that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The device ran out of memory with batch.micro {config.batch.micro}.",
            "Lower it, or pass --activation_checkpointing or --deepspeed.zero_stage 2; the run stays the "
            "same run. `trapezia plan` estimates what fits.",
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"{error.filename or config.run_dir}: {error.strerror}.", "Make room, then run the same command."
        ) from error
