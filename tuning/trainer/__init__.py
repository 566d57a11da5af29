"""TRL's SFTTrainer, fed by our loader."""
