"""franky-sim on a loopback address, which it prints. It ends with its input."""

import math
import sys

from franky_sim import SimulationServer
from franky_sim.mujoco_simulator import MujocoSimulator

with MujocoSimulator(enable_visualization=False) as simulator:
    robot = simulator.add_robot(
        initial_q=[0, 0, 0, -2.2, 0, 2.2, math.pi / 4], initial_hand_width=0.08
    )
    with SimulationServer(simulator) as server:
        server.run_async()
        print("listening on", robot.hostname, flush=True)
        sys.stdin.read()
