"""Quality metrics: SSIMULACRA2, PSNR and the local error limits."""

from kmq.parallel import get_kernel_path

__path__ = get_kernel_path(__path__)
