"""Lists of arrays over ZeroMQ, in tensorcom's protocol, so that either end can be tensorcom's."""

from feedline.broadcast.receiver import Receiver
from feedline.broadcast.sender import Sender

__all__ = ["Receiver", "Sender"]
