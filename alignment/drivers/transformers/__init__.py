"""Hugging Face transformers as an independent check: eager attention, and torch's own AdamW."""
