"""Human Atari demonstrations, stored as one action per emulator frame."""

from pathlib import Path

import ale_py
import numpy as np
from ale_py import roms

from scil_imitation import Demonstrations, atari
from scil_imitation.data.frame_store import FrameStore, compute_stack_rows
from scil_imitation.space_utils.spaces import ROOT_KEY


def replay_actions(path: Path, game: str) -> Demonstrations:
    """Replay an .npz action log in the emulator. As in Atari-HEAD, each frame is one step.

    Raises:
        ValueError: An emulator reward differs from the logged one.
    """
    log = dict(np.load(path))
    emulator = ale_py.ALEInterface()
    emulator.setFloat("repeat_action_probability", 0)
    emulator.loadROM(Path(str(roms.get_rom_path(game))))
    emulator.reset_game()
    screen = emulator.getScreenRGB()
    frames = [atari.to_frame(screen, screen)]
    for step, (action, reward) in enumerate(zip(log["actions"], log["rewards"], strict=True)):
        if step == log["ram_patch_step"]:
            for address, value in zip(log["ram_patch_index"], log["ram_patch_value"], strict=True):
                emulator.setRAM(address, value)
        if emulator.act(int(action)) != reward:
            raise ValueError(f"The replay of {path} diverges at frame {step}. Use ale-py 0.10.2.")
        previous_screen = screen
        screen = emulator.getScreenRGB()
        frames.append(atari.to_frame(previous_screen, screen))
    index = compute_stack_rows(
        np.arange(len(frames)), 0, atari.FRAME_STACK, atari.FRAME_SKIP, pad_with_zeros=True
    )
    store = FrameStore(np.stack(frames)[:, None], index, (atari.FRAME_STACK, *frames[0].shape))
    actions = log["actions"].astype(np.int64)
    return Demonstrations.from_columns(
        {ROOT_KEY: store}, actions, np.array([len(actions)]), np.array([False])
    )
