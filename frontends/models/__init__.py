"""Hugging Face models, built from their configs. Importing this needs torch."""

from ascendsim.configs.extras import require

require("torch")
