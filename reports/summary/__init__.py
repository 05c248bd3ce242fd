"""The figures of a report, as plain data, and how they follow from a timing."""
