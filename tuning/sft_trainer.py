"""fms-hf-tuning's entry point: `tuning train` or, with --do_dataprocessing_only, `tuning prepare`."""

from tuning.cli import main

if __name__ == "__main__":
    main(has_command=False)
