"""The Hugging Face `Trainer`, with traincore's exact resume and logs."""

from traincore_transformers._trainer import Seq2SeqTrainer, TraincoreMixin, Trainer

__all__ = ["Seq2SeqTrainer", "TraincoreMixin", "Trainer"]
