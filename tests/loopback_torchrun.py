"""torchrun, with a store that listens on loopback. Its own would listen on every interface."""

import socket
import sys

import torch.distributed.run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
# torchrun asks for a store at this port, and a process's tenants share one.
store = torch.distributed.TCPStore(
    host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
torch.distributed.run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
