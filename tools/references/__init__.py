"""Makers of tiny seeded models, each with what transformers gives for it. tools/make-references runs them."""
