"""mmengine picks Apple's GPU wherever there is one, and takes no argument against that.

mmdet's post-processing and torchvision's ops need float64 and kernels that it lacks, so we stay on the CPU there.
Can go when the tests pass on that device.
"""

from mmengine.device import utils


def disable_apple_gpu() -> None:
    if utils.DEVICE == 'mps':
        utils.DEVICE = 'cpu'
