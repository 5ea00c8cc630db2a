import sys

from compmode.cli import main

sys.exit(main())
