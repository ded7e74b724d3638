"""Declared operations, their custom calls, and `chain`: all that leans on JAX's interpreters."""
