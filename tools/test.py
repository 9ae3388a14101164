"""The same as `dsanet test`."""

import sys

from dsanet_mmdet.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
