"""Distil a multi-camera robot policy into one that works from any single view."""

import gymnasium

gymnasium.register("viewdistill/Lift-v0", entry_point="viewdistill.evaluate:make_gym_env")
