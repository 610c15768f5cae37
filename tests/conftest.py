import signal

import torch

torch.set_num_threads(1)  # tests run side by side, and the networks in them are tiny
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the trainers would rightly ignore it
