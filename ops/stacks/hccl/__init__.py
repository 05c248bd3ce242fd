"""HCCL, the vendor's library of collectives."""
