"""Work that runs a launch at a time, as torch and Paddle run it."""
