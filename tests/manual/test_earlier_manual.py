"""What the manual of 0.2.0 showed still works. To drop an entry, add an upgrade step to CHANGELOG.md."""

import pkgutil
import runpy
from pathlib import Path

import pytest

from support.manual import shell_commands
from support.tiny_checkpoints import tiny_checkpoint
from trapezia.cli.main import parse
from trapezia.eval.results import read_result

# Modules below `trapezia`, each with the names that were shown.
NAMES = {
    "data.aperture.policies": "compress merge_similar pool_grid evict mask widen",
    "data.aperture.readouts": "read log_width",
    "data.aperture.streaming": "Compressor",
    "data.aperture.support": "Support points intervals boxes total merge concatenate translate dilate",
    "data.aperture.tokens": "Tokens pool join in_order",
    "data.aperture.widths": "widths_from_centres",
    "data.batch": "step_indices",
    "data.dataset": "open_dataset",
    "data.media.encoding": "Encoder",
    "data.media.parts": "MediaPart",
    "data.media.recipe": "MediaRecipe",
    "data.media.writing": "write_media_dataset",
    "data.sampler": "Sampler open_set",
    "eval.closed_forms": "oscillator steady_state_gain critically_damped_transition oscillates kda_spectrum",
    "eval.harness.model": "",
    "eval.intervention_limits": "Limited",
    "eval.job": "Job Summary in_batches",
    "eval.options": "SubjectOptions",
    "eval.plotting": "figure_file",
    "eval.results": "fingerprint",
    "eval.runner": "run_job",
    "eval.statistics": "",
    "eval.subject": "open_subject",
    "kernels.chunked": "scan",
    "kernels.contract": "ScanInputs ScanState",
    "kernels.cpu.allocator": "keep_freed_memory",
    "kernels.fused": "Kernels",
    "models.generation": "generate",
    "models.loading": "locate",
    "models.media": "multiplied placed",
    "models.streaming": "prefill",
    "tables": "Table",
    "train.bench.scan": "",
    "train.feed": "Feed",
    "train.launch": "train",
}
# Between them, these have every command and flag of its examples.
COMMANDS = r"""
trapezia aperture compress sets/clips --out sets/clips-16 --media.picture_tokens 16 --media.sound_tokens 8
trapezia aperture report runs/centre --out report.html
trapezia aperture show ball.mkv --media.picture_tokens 12 --media.sound_tokens 4
trapezia aperture streams onset --clips a.mp4 b.mp4 --held_out_clips c.mp4 --out sets/onset
trapezia bench --config my.yaml --parts step --backends triton mamba_ssm
trapezia bench --parts scan --out scan.json
trapezia compare evaluations/model-a evaluations/model-b --json
trapezia compare runs/plain runs/rotary --out report.html
trapezia doctor
trapezia eval aperture runs/centre --data sets/onset
trapezia eval choice runs/media --data MVBench/json --clips MVBench/video
trapezia eval corpus runs/media --data captions.jsonl --shuffle_media
trapezia eval corpus runs/rotary --corpus codeparrot
trapezia eval corpus runs/rotary --data 'notes/*.jsonl' --text_field body
trapezia eval longbench runs/rotary --data LongBench/data.zip --prompts LongBench/config
trapezia eval pg19 runs/rotary --data books/ --lengths 2000 --intervention forget.py:faster,layers=0:2
trapezia eval tasks runs/rotary --tasks mmlu --num_fewshot 5 --name mmlu
trapezia export runs/rotary --out exported/hf --format transformers
trapezia fetch --config tiny --set 'evaluations.extra={command: eval tasks, tasks: [piqa]}'
trapezia generate runs/gated/runs/gated/seed-42 --prompt import --trust_code
trapezia generate runs/mixed --data captions.jsonl --document 3
trapezia generate runs/mixed --media harbour.mp4 --prompt 'The clip shows'
trapezia generate runs/rotary --prompt 'The harbour was' --temperature 0.8 --top_p 0.95
trapezia plan --config 187m --gpus 16
trapezia prepare books/ --tokenizer books.model --out sets/edu --part 0/16
trapezia prepare clips.jsonl --tokenizer books.model --out sets/clips --media.picture_tokens 64
trapezia prepare fineweb-edu --tokenizer meta-llama/Llama-3.1-8B --max_tokens 100.001B --out sets/edu
trapezia prepare val.bin 'train-*.bin' --adopt uint16 --tokenizer openai-community/gpt2 --out sets/mine
trapezia probe layers run --lambada lambada.jsonl --relations relations --limit 300
trapezia probe perplexity RUN --conditions edits.py:halve edits.py:halve,layers=0:2
trapezia probe perplexity run --data books/test --lengths 256 1000 2000
trapezia probe phase run --data books/test
trapezia probe state run --data books/test --lengths 2000 4000 8000 --skip 1000
trapezia score runs/rotary/eval/step-00190735/longbench --code_ratio indel
trapezia status runs/paper
trapezia study --config aperture-onset --set 'data.clips=[a.mp4,b.mp4]' 'data.held_out_clips=[c.mp4]'
trapezia study --config paper --out runs/paper --slurm --site site.yaml --seeds 42 43 44
trapezia study --config paper --out runs/paper --slurm --site site.yaml --smoke
trapezia tokenizer books/train --vocab_size 8192 --out books.model
trapezia tracking runs/mod3 --out report.html
trapezia train --config 187m --data.mix '{sets/web: 0.9, sets/clips: 0.1}' --run_dir runs/mixed
trapezia train --config 187m --init_from runs/rotary --data.path sets/clips --model.readout rms \
  --run_dir runs/tuned
trapezia train --config 187m --model.attention_every 6 --model.attention_rope_fraction 0 \
  --data.path sets/web --run_dir runs/hybrid
trapezia train --config arithmetic --steps 3500 --task.ramp_steps 3500 --optimizer.lr 2.68e-3 \
  --model.rope_fraction 0 --arm no_rotation --run_dir runs/no_rotation
trapezia train --config mine.yaml --run_dir runs/mine --seed 1 --compile --probe.data books/ \
  --probe.lengths 2000 8000
trapezia train --config mod3 --model.dynamics underdamped --run_dir runs/mod3
trapezia train --config tiny --data.path prepared --run_dir run --steps 1000 --data.context 256 \
  --model.d_model 96 --model.n_layers 4 --optimizer.lr 6e-3 --optimizer.min_lr 3e-4 --checkpoint.every 250 \
  --validation.every 500 --validation.tokens 32768 --stop_at 500
trapezia verify sets/books
"""
ENDINGS = """
import sys
from pathlib import Path

import torch

from trapezia.eval.job import Job, Summary, in_batches
from trapezia.eval.options import SubjectOptions
from trapezia.eval.results import fingerprint
from trapezia.eval.runner import run_job
from trapezia.eval.subject import open_subject
from trapezia.models.loading import locate
from trapezia.models.streaming import prefill
from trapezia.tables import Table

TEXTS = ["The end.", "And then the"]


def measure(subject, texts):
    for text in texts:
        hidden, _ = prefill(subject.model, torch.tensor([subject.tokenizer.encode(text)]))
        yield {"eos": subject.model.logits(hidden)[0].softmax(-1)[subject.tokenizer.eos_id].item()}


def summarise(records, folder):
    rows = [[record["item"], f"{record['eos']:.4f}"] for record in records]
    return Summary({"texts": len(rows)}, [Table("Chance of ending", ["text", "EOS"], rows)])


job = Job(
    evaluator="endings",
    name="endings",
    protocol={},
    data={"source": "endings.py", "fingerprint": fingerprint(TEXTS)},
    batches=in_batches(((text, text) for text in TEXTS), 8),
    measure=lambda subject, texts: list(measure(subject, texts)),
    summarise=summarise,
)
subject = open_subject(locate(sys.argv[1]), SubjectOptions())
if result := run_job(job, subject, Path(sys.argv[2])):  # None on ranks but the first
    print(*result.tables)
"""


@pytest.mark.parametrize("module", NAMES)
def test_its_python_names_resolve(module):
    found = pkgutil.resolve_name(f"trapezia.{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("words", list(shell_commands(COMMANDS)), ids=lambda words: " ".join(words[:2]))
def test_its_commands_parse(words):
    parse(words)


def test_its_evaluator_script_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("endings.py").write_text(ENDINGS)
    model = tiny_checkpoint(tmp_path / "model")
    monkeypatch.setattr("sys.argv", ["endings.py", "model", "result"])
    texts = runpy.run_path("endings.py")["TEXTS"]
    chances = (model.next_logits(model.tokenizer.encode(text)).softmax(-1) for text in texts)
    expected = [chance[model.tokenizer.eos_id].item() for chance in chances]
    assert [record["eos"] for record in read_result(Path("result")).records] == pytest.approx(
        expected, rel=1e-3
    )
