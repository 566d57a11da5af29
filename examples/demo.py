"""Fine-tune SmolLM2 on the sample data, kill the run half way, resume it, and show the loss."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

CONFIG = Path(__file__).parent.parent / "configs" / "demo.yaml"
STEPS, KILLED_AFTER = 12, 6
FLAGS = f"""--model HuggingFaceTB/SmolLM2-135M-Instruct --use-cpu --use-peft --learning-rate 2e-3 --max-steps {STEPS}
    --per-device-train-batch-size 2 --save-steps {KILLED_AFTER} --eval-steps {KILLED_AFTER} --logging-steps 1"""


def start(out: Path, *more: str) -> subprocess.Popen[bytes]:
    words = ["tuning", "train", "--data-config", str(CONFIG), *FLAGS.split(), "--output-dir", str(out), *more]
    print(f"\n$ {shlex.join(words)}\n", flush=True)
    return subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.DEVNULL)


def kill_after_checkpoint(run: subprocess.Popen[bytes], out: Path) -> None:
    while not (out / f"checkpoint-{KILLED_AFTER}" / "trainer_state.json").exists():
        if run.poll() is not None:
            sys.exit("The first run ended before its checkpoint.")
        time.sleep(0.1)
    time.sleep(0.5)
    run.kill()
    run.wait()
    print(f"\n\nKilled the run after step {KILLED_AFTER}.")


def show_losses(out: Path) -> None:
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    validation = {entry["step"]: f"{entry['eval_loss']:.3f}" for entry in history if "eval_loss" in entry}
    table = Table("step", "run", "loss", "validation loss")
    for entry in history:
        if "loss" in entry:
            run = "first" if entry["step"] <= KILLED_AFTER else "resumed"
            table.add_row(str(entry["step"]), run, f"{entry['loss']:.3f}", validation.get(entry["step"]))
    Console().print(table)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        kill_after_checkpoint(start(out), out)
        if start(out, "--resume-from-checkpoint").wait():
            sys.exit("The resumed run failed.")
        show_losses(out)


if __name__ == "__main__":
    main()
