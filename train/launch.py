"""From a config to a finished run: check everything, resume or start, and hand over to the loop."""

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

from trapezia.caches import local_caches
from trapezia.console import log, warn
from trapezia.errors import MachineFault, UserError
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.lock import Lock, lock_folder
from trapezia.models.checkpoint import check_mixer_code
from trapezia.models.costs import parameter_count
from trapezia.ranks import current_ranks
from trapezia.runs import RunFolder
from trapezia.stopping import StopRequest, save_on_ctrl_c, stop_with_launcher
from trapezia.train import hardware, provenance
from trapezia.train.checkpoints import Checkpoints
from trapezia.train.config import Backend, TrainConfig, compiles, with_absolute_paths
from trapezia.train.corpus import open_corpus, with_room_for_media, with_vocabulary
from trapezia.train.data_order import with_data_order
from trapezia.train.feed import Feed
from trapezia.train.initial import initial_model, with_source_model
from trapezia.train.loop import Loop
from trapezia.train.media import recipe_for, with_media
from trapezia.train.memory import choose_zero_stage, memory_of
from trapezia.train.metrics import MetricsLog, rewind
from trapezia.train.provenance import FINISHED, Earlier
from trapezia.train.schedule import split_batch, tokens_through
from trapezia.train.shared_backend import agree_within_study
from trapezia.train.team import Team, environment, joined
from trapezia.train.tracking import open_task
from trapezia.train.watchdog import Watchdog, watching

if TYPE_CHECKING:
    from trapezia.train.probe import Probe

VISIBILITY_SECONDS = 90.0  # NFS may take a minute to show another node's new file


def feed_for(config: TrainConfig) -> Feed:
    return open_corpus(config) if config.task.name is None else open_task(config)


def train(
    config: TrainConfig, stop: StopRequest, open_feed: Callable[[TrainConfig], Feed] = feed_for
) -> dict[str, Any]:
    """Train to the last step, on every rank, and return what finished.json holds. May raise `Stopped`."""
    if config.run_dir is None:
        raise UserError("run_dir is not set. Give --run_dir a folder for the run.")
    config = with_absolute_paths(config)
    run = RunFolder(Path(str(config.run_dir)))
    split_batch(config.batch, current_ranks().world_size)
    device = hardware.choose_device(config.device)
    if device.type == "cpu":
        keep_freed_memory()
    with ExitStack() as stack:
        stack.enter_context(_explaining_shortages(config))
        stack.enter_context(stop_with_launcher(stop))
        stack.enter_context(environment(local_caches()))
        watchdog = stack.enter_context(watching(config.deepspeed))
        team = stack.enter_context(joined(device, config.deepspeed.collective_timeout))
        hardware.share_cores(team)
        with team.together():
            config = with_room_for_media(config)
            feed = open_feed(config)
        with team.together():
            lock = stack.enter_context(lock_folder(run.path)) if team.ranks.is_first else None
        _check_shared(run, feed, lock, team)
        earlier = team.first(lambda: provenance.read_earlier(run))
        with team.together():
            asked, config = config, _settle(config, run, feed, earlier, device)
            if feed.recipe is not None and config.model.readout != asked.model.readout:
                feed = open_feed(config)  # init_from brought a readout, which the batches must follow

        config = _with_speed_settings(config, team)

        checkpoints = Checkpoints(run, config, team, lock, feed.tokenizer)
        done = checkpoints.latest_sound()
        with team.together():
            if done and not config.allow_edited_mixer:
                check_mixer_code(run.checkpoint(done), config.model)
        if done == config.steps and team.first(run.finished.is_file):
            log(f"{run.path} is already finished.")
            unprobed = team.first(checkpoints.unprobed_steps)
            if unprobed and (probe := _open_probe(config, feed, run, team, resumed=True)):
                for step in unprobed:
                    watchdog.expect(f"the probe of step {step:,}", slow=True)
                    probe.measure(step, stop)
        else:
            for mark in (run.finished, run.diverged):
                team.first(partial(mark.unlink, missing_ok=True))
            config = replace(config, backend=_backend(config, feed, earlier, team))
            pauses = _train_from(done, config, feed, checkpoints, earlier, watchdog, stop)
            team.first(lambda: FINISHED.write(run.finished, _summary(run, config, pauses)))
            if reason := team.first(run.divergence):
                warn(f"The run has diverged, and reports will give it no verdict. {reason}")
        return team.first(lambda: FINISHED.read(run.finished))


def _check_shared(run: RunFolder, feed: Feed, lock: Lock | None, team: Team) -> None:
    """Nodes with disks of their own would train on different data, or scatter each checkpoint."""
    if len(set(team.gather(feed.fingerprint))) > 1:
        raise UserError("The ranks find different data at data.path. Give every node the same copy.")
    mark = run.path / team.gather(lock.file.relative_to(run.path) if lock else Path())[0]
    patience = time.monotonic() + VISIBILITY_SECONDS
    with team.together():
        while not mark.exists():
            if time.monotonic() > patience:
                raise UserError(
                    f"{run.path} on {socket.gethostname()} is not the folder that the first rank writes. "
                    "Put --run_dir on a file system that all nodes share."
                )
            time.sleep(0.2)


def _settle(
    config: TrainConfig, run: RunFolder, feed: Feed, earlier: Earlier | None, device: torch.device
) -> TrainConfig:
    """Decide what the config leaves open, but for the back end, and hold it against the folder's run."""
    if earlier is not None:
        config = provenance.inherit(config, earlier)
    config = with_vocabulary(
        with_source_model(config, earlier.config.model if earlier else None), feed.vocab_size
    )
    config = with_media(config, feed)
    config = replace(config, precision=hardware.choose_precision(config.precision, device))
    if earlier is not None:
        provenance.check_same_run(run, config, feed.fingerprint, earlier)
    return config


def _with_speed_settings(config: TrainConfig, team: Team) -> TrainConfig:
    """Resolve `deepspeed.zero_stage` and `compile`, alike on all ranks."""
    engine = config.deepspeed
    if engine.zero_stage == "auto":
        hosts = team.gather(socket.gethostname())
        room = min(team.gather(memory_of(team.device, hosts.count(socket.gethostname()))))
        stage = choose_zero_stage(config, team.ranks.world_size, team.device.type, room)
        config = replace(config, deepspeed=replace(engine, zero_stage=stage))
    return replace(config, compile=compiles(config, team.device.type))


def _backend(config: TrainConfig, feed: Feed, earlier: Earlier | None, team: Team) -> Backend:
    try:
        return agree_within_study(config, team, media=feed.recipe is not None)
    except UserError as error:
        # A node whose kernels are unsound is to be left for another, and is no reason to change the run.
        if isinstance(error, MachineFault) or earlier is None or earlier.config.backend != config.backend:
            raise
        raise UserError(
            f"{error} The run has used it so far; name another with --backend to go on."
        ) from error


def _train_from(
    done: int,
    config: TrainConfig,
    feed: Feed,
    checkpoints: Checkpoints,
    earlier: Earlier | None,
    watchdog: Watchdog,
    stop: StopRequest,
) -> dict[str, float]:
    """Train the remaining steps, and return the loop's `pause_seconds`."""
    run, team = checkpoints.run, checkpoints.team
    if done:
        checkpoints.check_layout(done)
    with team.together():
        checkpoints.recipe = recipe_for(config, feed, run.checkpoint(done) if done else None)
        feed = with_data_order(feed, config, run.checkpoint(done) if done else None)
        checkpoints.data_order = feed.order
        model = initial_model(config, feed.tokenizer, resumed=done > 0)
    probe = _open_probe(config, feed, run, team, resumed=done > 0)
    peak_flops = sum(team.gather(hardware.peak_flops(config, team.device)))

    from trapezia.train.engine import Engine  # DeepSpeed loads only once nothing is left to refuse

    with closing(Engine(model, config, team)) as engine:
        if done:
            watchdog.expect(f"loading step {done:,}", slow=True)
            with team.together():
                engine.load_state(run.checkpoint(done))
        facts = {
            "from_step": done,
            "ranks": team.ranks.world_size,
            "hosts": sorted(set(team.gather(socket.gethostname()))),
            "device": hardware.device_name(team.device),
            "peak_flops": peak_flops,
        }
        team.first(lambda: provenance.record_attempt(run, config, feed, earlier, facts))
        skipped = team.first(lambda: rewind(run, done))
        with team.together():
            metrics = MetricsLog(run, done + 1, writes=team.ranks.is_first)
        log(_announcement(config, team, done))
        with closing(metrics), closing(checkpoints), save_on_ctrl_c(stop):  # a save flushes the metrics
            loop = Loop(config, team, feed, engine, checkpoints, metrics, probe, watchdog, stop, peak_flops)
            loop.run(done, skipped)
        return loop.pause_seconds


def _open_probe(
    config: TrainConfig, feed: Feed, run: RunFolder, team: Team, *, resumed: bool
) -> "Probe | None":
    if not (config.probe.data and feed.tokenizer):
        return None
    from trapezia.train.probe import open_probe

    try:
        with team.together():
            return open_probe(config, feed.tokenizer, run, team)
    except UserError as error:
        if not resumed:
            raise
        # The books were there when the run began. An outage must not keep it from going on.
        warn(f"Resuming without the probe, whose checkpoints are kept for the next start. {error}")
        return None


def _announcement(config: TrainConfig, team: Team, done: int) -> str:
    ranks, device = team.ranks.world_size, hardware.device_name(team.device)
    micro, passes = split_batch(config.batch, ranks)
    context = config.data.context if config.task.name is None else f"at most {config.task.last_length}"
    return (
        f"{parameter_count(config.model):,} parameters on {device}, in {config.precision}, with ZeRO "
        f"{config.deepspeed.zero_stage} and the {config.backend} scan{', compiled' * bool(config.compile)}. "
        f"A step is {ranks} × {passes} × "
        f"{micro} × {context} tokens (ranks × passes × samples × context).\n"
        + (f"Resuming from step {done:,} of {config.steps:,}." if done else f"Starting {config.run_dir}.")
    )


@contextmanager
def _explaining_shortages(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The device ran out of memory with batch.micro {config.batch.micro}. Lower it, or pass "
            "--activation_checkpointing or --deepspeed.zero_stage 2; the run stays the same run. "
            "`trapezia plan` estimates what fits."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"{error.filename or config.run_dir}: {error.strerror}. Make room, then run the same command."
        ) from error


def _summary(run: RunFolder, config: TrainConfig, pause_seconds: dict[str, float]) -> dict[str, Any]:
    records = run.read_metrics() or [{}]
    timed = [record["seconds"] for record in records if "seconds" in record]
    return {
        "step": config.steps,
        "tokens": tokens_through(config, config.steps),
        "loss": records[-1].get("loss"),
        "validation_loss": records[-1].get("validation_loss"),
        "validation_perplexity": records[-1].get("validation_perplexity"),
        "skipped_steps": sum("skipped" in record for record in records),
        "tokens_per_second": tokens_through(config, len(timed)) / sum(timed) if timed else None,
        "pause_seconds": pause_seconds,
        "backend": config.backend,
    }
