"""List what users can rely on: commands, flags, settings, presets and the documented Python names."""

import argparse
import importlib
import inspect
import json
import pkgutil
from dataclasses import asdict

from jsonargparse import ArgumentParser

from trapezia.cli.main import COMMANDS
from trapezia.slurm.site import Site
from trapezia.train import config as training
from trapezia.train.study import config as studies

# What the docs name. Of a module, that is every public function and class.
DOCUMENTED = (
    "trapezia:load",
    "trapezia.data.aperture.policies",
    "trapezia.data.aperture.readouts:read",
    "trapezia.data.aperture.streaming:Compressor",
    "trapezia.data.aperture.support",
    "trapezia.data.aperture.tokens",
    "trapezia.data.aperture.widths:widths_from_centres",
    "trapezia.data.batch:Batch",
    "trapezia.data.batch:step_indices",
    "trapezia.data.dataset:open_dataset",
    "trapezia.data.huggingface:TrapeziaTokenizer.__init__",
    "trapezia.data.media.encoding:Encoder",
    "trapezia.data.media.encoding:Encoder.encode",
    "trapezia.data.media.parts:MediaPart",
    "trapezia.data.media.recipe:MediaRecipe",
    "trapezia.data.media.writing:write_media_dataset",
    "trapezia.data.sampler:Sampler",
    "trapezia.data.sampler:Sampler.batch",
    "trapezia.data.sampler:open_set",
    "trapezia.eval.closed_forms",
    "trapezia.eval.harness.model:TrapeziaLM",
    "trapezia.eval.intervention_limits:Limited",
    "trapezia.eval.job:Job",
    "trapezia.eval.job:Summary",
    "trapezia.eval.job:in_batches",
    "trapezia.eval.options:SubjectOptions",
    "trapezia.eval.plotting:figure_file",
    "trapezia.eval.results:fingerprint",
    "trapezia.eval.runner:run_job",
    "trapezia.eval.statistics",
    "trapezia.eval.subject:open_subject",
    "trapezia.kernels.contract:ScanInputs",
    "trapezia.kernels.cpu.allocator:keep_freed_memory",
    "trapezia.models.generation:generate",
    "trapezia.models.huggingface:TrapeziaConfig.__init__",
    "trapezia.models.huggingface:TrapeziaForCausalLM.forward",
    "trapezia.models.intervention:Site",
    "trapezia.models.language_model:LanguageModel.forward",
    "trapezia.models.language_model:Output",
    "trapezia.models.loading:locate",
    "trapezia.models.streaming",
    "trapezia.tables:Table",
    "trapezia.train.feed:Feed",
    "trapezia.train.launch:train",
)
PLAIN = (bool, int, float, str, type(None))


def surface():
    """A later version may add keys to the mappings and items to the ends of the lists, and nothing else."""
    defaults = training.to_flat(training.TrainConfig())
    presets = {name: training.to_flat(training.load_config(name)) for name in training.preset_names()}
    listing = {
        "commands": {name: _command(name) for name in COMMANDS},
        "training keys": defaults,
        "training presets": {
            name: {key: value for key, value in preset.items() if value != defaults[key]}
            for name, preset in presets.items()
        },
        "study keys": asdict(studies.Study()),
        "study presets": dict.fromkeys(studies.preset_names()),
        "site keys": asdict(Site()),
        "python": {name: _signature(function) for name, function in _documented()},
    }
    return json.loads(json.dumps(listing))


def _command(name):
    parser = ArgumentParser()
    importlib.import_module(f"trapezia.cli.{name.replace(' ', '_')}").configure(parser)
    actions = [action for action in parser._actions if action.dest != "help"]
    return {
        "arguments": [action.dest for action in actions if not action.option_strings],
        "required": " ".join(action.dest for action in actions if action.required),
        "flags": {
            flag: None if action.default == argparse.SUPPRESS else action.default
            for action in actions
            for flag in action.option_strings
        },
        "choices": {action.dest: dict.fromkeys(action.choices) for action in actions if action.choices},
    }


def _documented():
    for name in DOCUMENTED:
        found = pkgutil.resolve_name(name)
        if not inspect.ismodule(found):
            yield name, found
            continue
        for inner, member in inspect.getmembers(found, callable):
            if not inner.startswith("_") and getattr(member, "__module__", None) == name:
                yield f"{name}:{inner}", member


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {
        "in order": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "required": " ".join(each.name for each in named if each.default is each.empty),
        "defaults": {each.name: each.default for each in named if isinstance(each.default, PLAIN)},
    }
