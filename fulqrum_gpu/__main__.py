import sys

from fulqrum_gpu.cli.main import main

sys.exit(main())
