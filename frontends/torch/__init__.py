"""torch modules and functions, timed from their shapes. Importing this needs torch."""

from ascendsim.configs.extras import require

require("torch")
