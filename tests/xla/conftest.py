"""torch_xla on the CPU. It must not look for a TPU, nor ask a cloud's metadata server."""

import os

os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
