"""What a checkpoint holds anyway that tells which run it comes from.

Its weights tell it if it was saved after `learn()`. One from the middle of a run has SB3's notes
on its latest episodes, each with a time to the microsecond.
"""

import glob
import hashlib
import re
from pathlib import Path
from typing import Any

import torch


def marks_of(model: Any) -> set[str]:
    episodes = (_episode_mark(episode) for episode in model.ep_info_buffer or ())
    return {weights_mark(model), *filter(None, episodes)}


def weights_mark(model: Any) -> str:
    digest = hashlib.sha256(str(model.num_timesteps).encode())
    for parameter in model.policy.parameters():
        digest.update(parameter.detach().flatten().view(torch.uint8).numpy(force=True))
    return digest.hexdigest()[:32]


def _episode_mark(episode: dict[str, Any]) -> str | None:
    """Without its time, another run may well have had the same episode."""
    return " ".join(str(episode.get(key)) for key in "rlt") if "t" in episode else None


class EpisodeMarks:
    """Picks the episodes to write down, so that SB3's short memory of them always holds one."""

    def __init__(self, model: Any) -> None:
        self._newest = model.ep_info_buffer[-1] if model.ep_info_buffer else None
        self._marked: Any = None

    def renew(self) -> None:
        """Have the next episode that ends marked."""
        self._marked = None

    def due(self, model: Any) -> str | None:
        """Call it at each step."""
        episodes = model.ep_info_buffer
        if not episodes or episodes[-1] is self._newest:
            return None
        self._newest = episodes[-1]
        if any(episode is self._marked for episode in episodes):
            return None
        self._marked = self._newest
        return _episode_mark(self._newest)


def folders_of_runs(folder: str) -> list[Path]:
    """`folder`, and those that SB3 has numbered like it: the run may have started in any."""
    path = Path(folder).absolute()
    numbered = re.fullmatch(r"(.*_)\d+", path.name)
    return list(path.parent.glob(f"{glob.escape(numbered[1])}[0-9]*")) if numbered else [path]
