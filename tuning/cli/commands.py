"""The commands. Each imports what it needs when it runs, so that `--help` and `validate` answer at once."""

import gc
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tuning.cli.flags import DataFlags, Model, Tokenizer, with_data_flags
from tuning.cli.loading import open_data
from tuning.errors import TuningError, file_errors, printable
from tuning.experimental import check_type
from tuning.files import as_path
from tuning.log import SPEAKS, log
from tuning.spec.config import PRESETS, DataConfig, preset_text

if TYPE_CHECKING:
    from tuning.processor import DataProcessor

# SFTConfig's default batch size, on one device.
_USUAL_BATCH_SIZE = 8

app = typer.Typer(
    help="Turn a data config, a preset or one path into training batches for a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut long flags short.
)


@app.command()
@with_data_flags
def prepare(
    model: Model,
    output_dir: Annotated[str, Option(help="Where the export goes: a folder, or a URL such as s3://bucket/export.")],
    flags: DataFlags,
    epochs: Annotated[int, Option(min=1, help="How many epochs to export.")] = 1,
    tokenizer: Tokenizer = None,
    num_train_dataset_shards: Annotated[int | None, Option(min=1, help="How many files of training data.")] = None,
    num_eval_dataset_shards: Annotated[int | None, Option(min=1, help="How many files of validation data.")] = None,
) -> None:
    """Export the examples in training order, as Parquet. Loads no model weights."""
    data = _open_without_model(flags, tokenizer or model)
    from tuning.export.write import write_export

    file_counts = {"train": num_train_dataset_shards, "validation": num_eval_dataset_shards}
    manifest = write_export(data.pipeline, as_path(output_dir), epochs, file_counts)
    training = sum(shard.examples for shard in manifest.shards["train"])
    validation = sum(shard.examples for shard in manifest.shards["validation"])
    print(f"Exported {training:,} training and {validation:,} validation examples to {output_dir}")


@app.command()
@with_data_flags
def inspect(
    model: Model,
    flags: DataFlags,
    tokenizer: Tokenizer = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Per device, times ranks, times accumulation. Default 8.")
    ] = None,
    step: Annotated[int | None, Option(min=1, help="Show the examples of this training step.")] = None,
    examples: Annotated[int, Option(min=0, help="Otherwise, how many to show of each dataset.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[str | None, Option(help="Write it to this file as a page, too.")] = None,
) -> None:
    """Show what training would see. That is the plan, examples with their masks, and warnings. Loads no weights."""
    shows_examples = bool(html) or not as_json
    if step and not shows_examples:
        raise TuningError("--json holds no examples, so --step has no effect on it. Leave one out.")
    data = _open_without_model(flags, tokenizer or model)
    from tuning.report.examples import examples_of_step, first_examples
    from tuning.report.page import write_page
    from tuning.report.plan import with_steps
    from tuning.report.terminal import print_report

    report = data.report()
    pipeline = data.pipeline
    step_size = batch_size or _USUAL_BATCH_SIZE
    if step:
        shown = examples_of_step(pipeline, step, step_size)
    else:
        shown = first_examples(pipeline, examples if shows_examples else 0)
    if html:
        write_page(as_path(html), with_steps(report, step_size), shown)
    if as_json:  # The JSON counts steps only for a batch size that was given.
        print(json.dumps(with_steps(report, batch_size), indent=2))
    else:
        print_report(with_steps(report, step_size), shown)


def _open_without_model(flags: DataFlags, tokenizer: str) -> "DataProcessor":
    """Open the data for a command that builds no model, and so can mostly do without torch."""
    gc.set_threshold(100_000)  # Imports and chunks make many objects, and few cycles.
    config = flags.config()
    has_handlers = any(dataset.data_handlers for dataset in config.datasets)
    return open_data(config, tokenizer, needs_torch=has_handlers)  # A handler might load a model of its own.


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@with_data_flags
def train(
    context: typer.Context,
    model: Model,
    flags: DataFlags,
    tokenizer: Tokenizer = None,
    save_model_dir: Annotated[str | None, Option(help="Where the final model goes, if not to --output-dir.")] = None,
    merge_adapter: Annotated[
        bool, Option("--merge-adapter", help="Also save the adapter merged into its model, in merged/.")
    ] = False,
) -> None:
    """Fine-tune a model with TRL's SFTTrainer.

    Also takes every flag of TRL's SFTConfig and ModelConfig, such as --output-dir, --max-steps, --learning-rate and
    --use-peft. --resume-from-checkpoint alone resumes from the newest whole checkpoint in --output-dir. With the
    value auto, it starts afresh if there is none. SIGTERM saves a checkpoint, and ends the run with status 143.
    """
    config = flags.config()
    from tuning.cli.train import Saving, run_training
    from tuning.cli.trl_flags import parse_trl_flags

    own_flags = [flag for parameter in context.command.params for flag in parameter.opts]
    given = parse_trl_flags(context.args, own_flags)
    # TRL has these two flags as well, but typer has taken them.
    if flags.seed is not None:
        given["seed"] = flags.seed
    if flags.log_level is not None:
        given["log_level"] = flags.log_level.lower()
    closing_lines = run_training(config, model, given, tokenizer, Saving(save_model_dir, merge_adapter))
    if SPEAKS:
        print(closing_lines)


@app.command()
@with_data_flags
def validate(flags: DataFlags, file: Annotated[str | None, Argument(help="The same as --data-config.")] = None) -> None:
    """Check a config without reading its data. That covers keys, values, handlers, and that its paths exist."""
    from tuning.sources.discovery import find_sources
    from tuning.transform.handlers.binding import bind_steps

    config = replace(flags, data_config=file or flags.data_config).config()
    check_type(config.dataprocessor.type)
    config.dataprocessor.read_chat_template()
    for index, dataset in enumerate(config.datasets):
        bind_steps(config, index)
        try:
            find_sources(dataset)
        except TuningError as error:  # The data may be on another machine.
            log.warning(f"{config.origin.place(['datasets', index])}: {error}")
    names = ", ".join(dataset.name for dataset in config.datasets)
    print(printable(f"The config is valid. Datasets: {names}"))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config."""
    print(json.dumps(DataConfig.model_json_schema(), indent=2))


@app.command()
def presets(name: Annotated[str | None, Argument(help="The preset to print.")] = None) -> None:
    """List the presets, or print one as a config to start from."""
    if name:
        print(preset_text(name), end="")
        return
    for preset in PRESETS:
        first_comment = preset_text(preset).splitlines()[0].removeprefix("# ")
        print(f"{preset:<19}{first_comment}")


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the cached files. No run should be using them.")] = False,
    cache_dir: Annotated[str | None, Option(help="The cache, if not the default one.")] = None,
) -> None:
    """Show the cache's folder and size, or clear it."""
    from tuning.cache.folder import Cache

    found = Cache.at(cache_dir)
    with file_errors(f"use the cache in {found.folder}"):
        files = found.files()
        size = sum(file.stat().st_size for file in files)
        if clear:
            for file in files:
                file.unlink()
    contents = f"{len(files):,} files, {size / 1e6:,.1f} MB"
    if clear:
        print(f"{found.folder}: cleared {contents}")
    else:
        print(f"{found.folder}: {contents}")
