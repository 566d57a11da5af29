"""Run torchrun, `accelerate launch` or deepspeed with two or more gloo ranks, listening on loopback alone.

python tests/launch.py torchrun|accelerate|deepspeed RANKS ARGUMENT...
"""

import os
import socket
import sys

from torch.distributed import TCPStore

launcher, ranks, *arguments = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
# The launcher would listen on every address. It shares a store that its own process has on that port already.
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

if launcher == "torchrun":
    from torch.distributed.run import main

    flags = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
elif launcher == "deepspeed":
    from deepspeed.launcher.runner import main

    os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}  # Or rank 0 would listen.
    flags = f"--num_gpus {ranks} --master_addr 127.0.0.1 --master_port {port}"
else:
    from accelerate.commands.launch import main

    flags = f"--multi_gpu --num_processes {ranks} --main_process_ip 127.0.0.1 --main_process_port {port}"
sys.argv[1:] = [*flags.split(), *arguments]
main()
