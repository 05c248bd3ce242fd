"""The objects that the verbs return. Each can print itself and be saved."""
