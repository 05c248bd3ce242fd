"""Times one stage: instructions on the pipes of its cores."""
