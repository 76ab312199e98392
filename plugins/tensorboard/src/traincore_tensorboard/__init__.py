"""The `tensorboard` plugin, which writes scalars, media and hparams for TensorBoard."""

from traincore_tensorboard._sink import TensorBoard

__all__ = ["TensorBoard"]
