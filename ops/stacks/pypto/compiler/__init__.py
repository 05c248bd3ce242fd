"""What PyPTO's compiler makes of a whole kernel. docs/kernel-checks.md lists the rules."""
