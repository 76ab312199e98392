"""The plugin that the command turns on in the script, through the environment."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pluggy

from traincore import ConfigError, hookimpl, option, redact
from traincore_check_resume._script.isolation import turn_off_outputs
from traincore_check_resume._script.limits import Limiter
from traincore_check_resume._script.process import ScriptProcess, process_for
from traincore_check_resume._script.recorder import PointRecorder


@dataclass(kw_only=True)
class CheckResume:
    """Sends the run to a scratch folder, and registers the plugins that limit and record it."""

    plan: str | None = option(None, help="The command's instructions. Only the command sets it.")

    @hookimpl(trylast=True)  # so that no other plugin changes the folder back
    def configure_run(
        self, arguments: dict[str, Any], plugin_manager: pluggy.PluginManager
    ) -> None:
        if self.plan is None or not Path(self.plan).is_file():
            raise ConfigError(
                "The plugin 'check-resume' works only under its command, which turns it on. Remove "
                "it from the plugins, and run `traincore check-resume -- python train.py`."
            )
        process = process_for(Path(self.plan))
        folder = arguments["folder"]
        if not isinstance(folder, str | os.PathLike) or folder == "":
            return  # the core refuses it
        arguments["resume"] = _resume_in_scratch(arguments["resume"], process)
        arguments["folder"] = process.scratch_folder(_resolved(folder))
        if names := turn_off_outputs(plugin_manager, process.plan.kept_plugins):
            process.note(f"These plugins were off, so that nothing got out: {', '.join(names)}.")
        limiter = Limiter(process)
        recorder = PointRecorder(process, limiter, redact(os.fspath(folder)))
        plugin_manager.register(limiter, "check-resume-limiter")
        plugin_manager.register(recorder, "check-resume-recorder")


def _resume_in_scratch(resume: Any, process: ScriptProcess) -> Any:
    """The scratch folder is empty at first, and must be resumed from afterwards."""
    if resume in ("must", "never", "restart"):
        effect = "needs a checkpoint" if resume == "must" else "does not resume"
        process.note(f'resume="{resume}" {effect}, so it was checked as resume="auto".')
        return "auto"
    if resume != "auto" and resume != "" and isinstance(resume, str | os.PathLike):
        return process.redirected(_resolved(resume))
    return resume


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()
