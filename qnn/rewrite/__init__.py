"""Rewrite rules: patterns, the driver that applies them, lowering, and pipelines of passes."""

from qnn.rewrite.lowering import lower
from qnn.rewrite.pattern import Pattern, constant, either, match, once, where
from qnn.rewrite.pipeline import apply, rule

__all__ = ["Pattern", "apply", "constant", "either", "lower", "match", "once", "rule", "where"]
