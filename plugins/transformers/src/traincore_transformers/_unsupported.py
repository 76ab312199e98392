"""Settings of the Trainer that cannot be kept: each is refused or named before training starts."""

from transformers import Trainer

from traincore import ConfigError, warn

_USE_STOCK = "Turn it off, or use transformers.Trainer."


def check_settings(trainer: Trainer) -> None:
    """Refuse what would not resume exactly, and warn of what has another effect than before."""
    args = trainer.args
    for setting, (is_on, reason) in _refusals(trainer).items():
        if is_on:
            raise ConfigError(f"traincore cannot train with {setting}: {reason}. {_USE_STOCK}")
    if args.save_only_model:
        warn("save_only_model has no effect: a checkpoint holds all that a resume needs.")
    if args.push_to_hub:
        warn(
            "push_to_hub pushes nothing during training. save_model and trainer.push_to_hub upload "
            "all of output_dir, with the run's checkpoints and logs. To share only the model, turn "
            "it off and call trainer.model.push_to_hub."
        )


def _refusals(trainer: Trainer) -> dict[str, tuple[object, str]]:
    args = trainer.args
    is_sharded = "its state is sharded in a way that this Trainer cannot restore"
    parallelism = trainer.accelerator.parallelism_config
    return {
        "DeepSpeed": (trainer.is_deepspeed_enabled, is_sharded),
        "FSDP": (trainer.is_fsdp_enabled or args.fsdp, is_sharded),
        "tensor, context or sequence parallelism": (
            trainer.is_distributed_loading_by_transformers
            or (parallelism is not None and parallelism.non_data_parallel_size > 1),
            is_sharded,
        ),
        "XLA": (args.device.type == "xla", "its generators and loaders are not saved"),
        f"optim={args.optim.value!r}": (
            args.optim.value.endswith(("layerwise", "lomo")),
            "it steps during the backward pass, and its state is not saved",
        ),
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "the batch size may change at any step or start",
        ),
        "ignore_data_skip": (args.ignore_data_skip, "a resume always goes on with the next batch"),
        "enable_jit_checkpoint": (
            args.enable_jit_checkpoint,
            "the run already saves when it gets SIGTERM",
        ),
    }
