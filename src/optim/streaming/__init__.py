"""Weight streaming: parameters stay in host memory, and copies of them visit the device.

- `blocks` divides a model, and `plan` works out the memory that its blocks need.
- `modules` gives each module a subclass that reports calls and reads of weights to a `runner`.
- `cache` decides which copies are on the device. `uploads` makes them, and `saved` lets autograd
  drop them between forward and backward.
- `downloads` sends each gradient to its parameter. `host` places the parameters themselves.
"""

from .api import Streaming, stream, streaming_of
from .runner import is_streamed

__all__ = ["Streaming", "is_streamed", "stream", "streaming_of"]
