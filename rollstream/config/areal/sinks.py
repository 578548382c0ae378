"""Carries over where the curves go."""

from rollstream.config.areal.draft import RecipeDraft

_WANDB = "stats_logger.wandb"


def carry_sinks(draft: RecipeDraft) -> None:
    config = draft.config
    # Its value is never needed, and often refers to what only the cluster has.
    if config.raw(path := ("stats_logger", "tensorboard", "path")) is not None:
        config.taken.add(path)
        draft.settings["sinks.tensorboard"] = True
        draft.notes.append("TensorBoard's files are in sinks/tensorboard in the run's folder")
    if config.raw(("stats_logger", "wandb", "mode")) in (None, "disabled"):
        return
    if config.raw(("stats_logger", "wandb", "wandb_base_url")):
        # Or the run would be sent to W&B's public server.
        draft.to_do.append("sinks.wandb.project: first point WANDB_BASE_URL at your own server")
        return
    project = config[f"{_WANDB}.project"] or config["experiment_name"]
    draft.derive("sinks.wandb.project", f"{_WANDB}.project", project or draft.settings["run.name"])
    draft.derive("sinks.wandb.entity", f"{_WANDB}.entity", config[f"{_WANDB}.entity"] or None)
    mode = config[f"{_WANDB}.mode"]
    draft.derive("sinks.wandb.mode", f"{_WANDB}.mode", "online" if mode == "shared" else mode)
